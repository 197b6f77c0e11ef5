package nvme

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/uuid"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// VolumeID names a namespace by one of its identifiers, as Linux writes a wwid:
// "uuid." and a UUID, or "eui." and the 16 digits of an EUI-64 or the 32 of an NGUID.
// Unlike a namespace ID, it never passes to another volume.
type VolumeID string

// ParseVolumeID takes any letter case, and "nguid." for "eui.".
func ParseVolumeID(text string) (VolumeID, error) {
	kind, value, _ := strings.Cut(strings.ToLower(strings.TrimSpace(text)), ".")
	raw, err := hex.DecodeString(strings.NewReplacer("-", "", ":", "").Replace(strings.Trim(value, "{}")))
	switch {
	case kind != "uuid" && kind != "eui" && kind != "nguid":
		return "", fmt.Errorf("%q is no volume's identifier; write uuid.UUID or eui.HEX", text)
	case kind == "uuid" && (err != nil || len(raw) != 16):
		return "", fmt.Errorf("%q is no UUID; write 32 hexadecimal digits, as in uuid.6f1c1e2a-0b7d-4c55-9a31-5d2e7f40c1ab", value)
	case err != nil || len(raw) != 16 && (len(raw) != 8 || kind == "nguid"):
		return "", fmt.Errorf("%q is no NGUID or EUI-64; write 32 or 16 hexadecimal digits", value)
	case blank(raw):
		return "", fmt.Errorf("%q is all zeroes, which means that the namespace has no such identifier; use another, or its namespace ID", text)
	case kind == "uuid":
		return uuidVolume([16]byte(raw)), nil
	}
	return euiVolume(raw), nil
}

func uuidVolume(id [16]byte) VolumeID { return VolumeID("uuid." + uuid.UUID(id).String()) }

func euiVolume(id []byte) VolumeID { return VolumeID("eui." + hex.EncodeToString(id)) }

func blank(id []byte) bool { return !slices.ContainsFunc(id, func(b byte) bool { return b != 0 }) }

// volumeIDs lists the namespace's identifiers, best first.
func (ns namespace) volumeIDs() (ids []VolumeID) {
	if !blank(ns.UUID[:]) {
		ids = append(ids, uuidVolume(ns.UUID))
	}
	for _, id := range [][]byte{ns.NGUID[:], ns.EUI64[:]} {
		if !blank(id) {
			ids = append(ids, euiVolume(id))
		}
	}
	return ids
}

// volumeID is empty for a namespace that has no identifier.
func (ns namespace) volumeID() VolumeID { return append(ns.volumeIDs(), "")[0] }

// Volume describes a namespace.
type Volume struct {
	ID          VolumeID `json:"id"` // empty if it has no identifier
	NamespaceID uint32   `json:"namespace_id"`
	Size        uint64   `json:"size"`
	BlockSize   uint32   `json:"block_size"`
}

func (ns namespace) volume() Volume { return Volume{ns.volumeID(), ns.id, ns.Size, ns.BlockSize} }

// ListVolumes describes the namespaces of [Options.Subsystem] that can be served.
func ListVolumes(ctx context.Context, d Dialer, opts Options) (volumes []Volume, err error) {
	err = withController(ctx, newRealSystem(), d, opts, func(string) {}, func(s *adminQueue) error {
		return s.eachNamespace(func(ns namespace, unfit error) {
			if unfit == nil {
				volumes = append(volumes, ns.volume())
			}
		})
	})
	return volumes, err
}

// eachNamespace describes every active namespace, with the reason if it cannot be served.
func (aq *adminQueue) eachNamespace(f func(ns namespace, unfit error)) error {
	ids, err := aq.listNamespaces()
	if err != nil {
		return err
	}
	for _, id := range ids {
		switch ns, err := aq.describeNamespace(id); {
		case err == nil || errors.As(err, new(unusable)):
			f(ns, err)
		case !errors.Is(err, spec.ErrInactive):
			return err
		}
	}
	return nil
}

// selector says which namespace of the subsystem is the disk.
type selector struct {
	volume VolumeID
	nsid   uint32 // 0 for the only one
	// last is the namespace that was found before, if any was.
	last storedVolume
}

func (o Options) selector() selector { return selector{volume: o.Volume, nsid: o.NamespaceID} }

// errNoVolume is wrapped by the error for an identifier that no namespace has.
var errNoVolume = errors.New("has no volume")

func (aq *adminQueue) selectNamespace(want selector) (namespace, error) {
	switch last := want.last; {
	case want.volume != "":
		return aq.findVolume(want.volume, last.NamespaceID)
	case want.nsid != 0 || last.NamespaceID == 0:
		return aq.findNamespace(want.nsid)
	case last.ID == "":
		return aq.findNamespace(last.NamespaceID)
	}
	ns, err := aq.findVolume(want.last.ID, want.last.NamespaceID)
	if !errors.Is(err, errNoVolume) {
		return ns, err
	}
	// The subsystem's only namespace may have been made anew. One under another ID,
	// or among several, is more likely to be somebody else's.
	if only, other := aq.findNamespace(0); other == nil && only.id == want.last.NamespaceID {
		return only, nil
	}
	return ns, fmt.Errorf("the namespace that this disk used last is gone: %w", err)
}

// findVolume looks first under the namespace ID that the volume had last, if it had one.
func (aq *adminQueue) findVolume(id VolumeID, last uint32) (namespace, error) {
	if last != 0 {
		if ns, err := aq.describeNamespace(last); slices.Contains(ns.volumeIDs(), id) {
			return ns, err
		} else if err != nil && !errors.Is(err, spec.ErrInactive) && !errors.As(err, new(unusable)) {
			return ns, err
		}
	}
	var found namespace
	var unfit error
	var nsids []uint32
	err := aq.eachNamespace(func(ns namespace, err error) {
		if slices.Contains(ns.volumeIDs(), id) {
			found, unfit, nsids = ns, err, append(nsids, ns.id)
		}
	})
	switch {
	case err != nil:
		return found, err
	case len(nsids) == 0:
		return found, unusable{fmt.Errorf("subsystem %s %w %s; enable it on the target, or take a URL from: vhost-blk-rdma discover --by-id nvme+%s://%s",
			aq.Subsystem, errNoVolume, id, aq.dialer.Transport(), aq.dialer.Address())}
	case len(nsids) > 1:
		return found, unusable{fmt.Errorf("namespaces %s of subsystem %s all claim to be %s; give each an identifier of its own on the target", listed(nsids), aq.Subsystem, id)}
	}
	return found, unfit
}
