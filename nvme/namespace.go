package nvme

import (
	"errors"
	"fmt"
	"strings"

	"github.com/google/uuid"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// namespace is a namespace as one controller describes it.
type namespace struct {
	spec.Namespace
	id   uint32
	name string // its best identifier
	// onlyAt is the address of a namespace that has no identifier.
	onlyAt string
	// identity goes into the inflight area, so its form must never change.
	identity string
}

// unusable marks an error about the namespace, as opposed to the controller.
type unusable struct{ error }

func (u unusable) Unwrap() error { return u.error }

// errOtherNamespace is wrapped by the error for a namespace that is not ours.
var errOtherNamespace = errors.New("not the namespace that was opened")

// findNamespace describes namespace id, or the only one if that is 0.
func (aq *adminQueue) findNamespace(id uint32) (namespace, error) {
	if id == 0 {
		ids, err := aq.listNamespaces()
		switch {
		case err != nil:
			return namespace{}, err
		case len(ids) == 0:
			return namespace{}, unusable{fmt.Errorf("subsystem %s has no namespace; enable one on the target", aq.Subsystem)}
		case len(ids) > 1:
			return namespace{}, unusable{fmt.Errorf("subsystem %s has several namespaces (%s); name one at the end of the URL, as in /%d", aq.Subsystem, listed(ids), ids[0])}
		}
		id = ids[0]
	}
	ns, err := aq.describeNamespace(id)
	if !errors.Is(err, spec.ErrInactive) {
		return ns, err
	}
	ids, err := aq.listNamespaces()
	if err != nil {
		return namespace{}, err
	}
	return namespace{}, unusable{fmt.Errorf("subsystem %s has no namespace %d (it has %s); correct the URL, or enable the namespace on the target", aq.Subsystem, id, listed(ids))}
}

func (aq *adminQueue) listNamespaces() ([]uint32, error) {
	const perPage, most = spec.IdentifyBytes / 4, 1 << 16
	var ids []uint32
	for last := uint32(0); len(ids) < most; last = ids[len(ids)-1] {
		data, err := aq.identify(spec.IdentifyActiveList, last)
		if err != nil {
			return nil, fmt.Errorf("list the namespaces: %w", err)
		}
		page := spec.ParseNamespaceList(data)
		if ids = append(ids, page...); len(page) < perPage {
			return ids, nil
		}
	}
	return nil, fmt.Errorf("subsystem %s lists over %d namespaces; name one by its ID", aq.Subsystem, most)
}

func listed(ids []uint32) string {
	const most = 8
	if len(ids) == 0 {
		return "none"
	}
	text := strings.ReplaceAll(strings.Trim(fmt.Sprint(ids[:min(len(ids), most)]), "[]"), " ", ", ")
	if len(ids) > most {
		text += ", …"
	}
	return text
}

func (aq *adminQueue) describeNamespace(id uint32) (namespace, error) {
	ns := namespace{id: id}
	data, err := aq.identifyNamespace(spec.IdentifyNamespace, id)
	if err != nil {
		return ns, err
	}
	if ns.Namespace, err = spec.ParseNamespace(data); err == nil {
		// Controllers older than NVMe 1.3 have no descriptors.
		if data, err = aq.identifyNamespace(spec.IdentifyDescriptors, id); optional(err) != nil {
			return ns, err
		} else if err == nil {
			err = ns.ParseDescriptors(data)
		} else {
			err = nil
		}
	}
	switch {
	case errors.Is(err, spec.ErrInactive):
		return ns, err
	case err != nil:
	case ns.CommandSet != 0:
		err = errors.New("it is zoned, or otherwise not a plain block device; export a conventional namespace")
	case ns.MetadataBytes != 0:
		err = fmt.Errorf("it has %d bytes of metadata with each block; format it without metadata", ns.MetadataBytes)
	}
	if err != nil {
		return ns, unusable{fmt.Errorf("cannot serve namespace %d: %w", id, err)}
	}
	if ns.name = aq.nameOf(ns); ns.volumeID() == "" {
		ns.onlyAt = aq.dialer.Transport() + " " + aq.dialer.Address()
	}
	ns.identity = fmt.Sprintf("nvme %s %s %d", aq.Subsystem, ns.name, ns.BlockSize)
	return ns, nil
}

// identifyNamespace returns spec.ErrInactive for a namespace that is not there.
// Linux's target calls a disabled one a path error.
func (aq *adminQueue) identifyNamespace(structure, id uint32) ([]byte, error) {
	data, err := aq.identify(structure, id)
	var status spec.Status
	switch {
	case errors.As(err, &status) && (status.Code() == spec.StatusInvalidNamespace || status.PathRelated()):
		return nil, spec.ErrInactive
	case err != nil:
		return nil, fmt.Errorf("identify namespace %d: %w", id, err)
	}
	return data, nil
}

// nameOf is the namespace's best identifier.
func (aq *adminQueue) nameOf(ns namespace) string {
	switch {
	case ns.UUID != [16]byte{}:
		return "uuid." + uuid.UUID(ns.UUID).String()
	case ns.NGUID != [16]byte{}:
		return fmt.Sprintf("nguid.%x", ns.NGUID)
	case ns.EUI64 != [8]byte{}:
		return fmt.Sprintf("eui.%x", ns.EUI64)
	}
	return fmt.Sprintf("serial.%s.%d", aq.identity.Serial, ns.id)
}

// mustBe compares every identifier with those of the namespace that was opened.
func (ns namespace) mustBe(ours namespace) error {
	if ns.identity == ours.identity && ns.NGUID == ours.NGUID && ns.EUI64 == ours.EUI64 {
		return nil
	}
	describe := func(ns namespace) string { return fmt.Sprintf("%s, nguid %x", ns.identity, ns.NGUID) }
	return unusable{fmt.Errorf("namespace %d is %w: it is (%s), and was (%s); if it is the same disk, give it stable identifiers on the target (device_uuid on Linux)",
		ns.id, errOtherNamespace, describe(ns), describe(ours))}
}
