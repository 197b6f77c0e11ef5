package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// volumeReport is the JSON of the volume command. The doc tags are the text of
// the reference manual.
type volumeReport struct {
	URL             string       `json:"url" doc:"The path that answered"`
	Volume          string       `json:"volume" doc:"The volume's identifier; empty if it has none"`
	NamespaceID     uint32       `json:"namespace_id" doc:"Its number in the subsystem now"`
	Size            uint64       `json:"size" doc:"In bytes"`
	BlockSize       uint32       `json:"block_size" doc:"Logical block size in bytes"`
	Protection      string       `json:"protection" doc:"As writer.protection in the status of a sidecar with default settings"`
	Durability      string       `json:"durability" doc:"As in that status"`
	LateWrites      string       `json:"late_writes" doc:"As in that status"`
	Persistent      bool         `json:"persistent" doc:"Whether reservations survive a reboot of the target"`
	Generation      uint32       `json:"generation" doc:"The target's count of changes to the keys"`
	ReservationType string       `json:"reservation_type" doc:"Of the reservation that is held; empty if none is"`
	Registrants     []registrant `json:"registrants" doc:"Those that have a key on the volume"`
	LockHolder      string       `json:"lock_holder" doc:"Who holds this host's lock on it, in words; empty if nobody does"`
}

type registrant struct {
	Key         string `json:"key" doc:"Its reservation key"`
	HostID      string `json:"host_id" doc:"The host ID under which it registered"`
	Holder      bool   `json:"holder" doc:"Whether it holds the reservation"`
	Ours        bool   `json:"ours" doc:"Whether the key is one of vhost-blk-rdma's"`
	Role        string `json:"role" doc:"For such a key: waiting, running or paused, as its VM was last; or grant, from take"`
	Description string `json:"description" doc:"Who it is, in words"`
}

func newVolumeReport(path nvmeof.URL, v nvme.VolumeStatus) volumeReport {
	report := volumeReport{
		URL: path.String(), Volume: string(v.ID), NamespaceID: v.NamespaceID, Size: v.Size, BlockSize: v.BlockSize,
		Protection: v.Protection, Durability: v.Durability, LateWrites: v.LateWrites, Persistent: v.Persistent,
		Generation: v.Generation, ReservationType: v.ReservationType, Registrants: []registrant{}, LockHolder: v.LockHolder,
	}
	for _, r := range v.Registrants {
		report.Registrants = append(report.Registrants, registrant(r))
	}
	return report
}

// describeVolume writes for a person how a command found a volume and how it left it.
func describeVolume(w io.Writer, verb string, path nvmeof.URL, before, after nvme.VolumeStatus) {
	var holders, others, removed []string
	for _, r := range after.Registrants {
		if r.Holder {
			holders = append(holders, r.Description+"; "+after.ReservationType)
		} else {
			others = append(others, r.Description)
		}
	}
	for _, r := range before.Registrants {
		if !slices.ContainsFunc(after.Registrants, func(kept nvme.Registrant) bool { return kept.HostID == r.HostID }) {
			removed = append(removed, r.Description)
		}
	}
	protection := control.DescribeProtection(after.Protection)
	if after.Protection == control.ProtectionReservation && holders == nil {
		holders = []string{"nobody"}
	} else if after.Protection == control.ProtectionReservation && !after.Persistent {
		protection += "; the target forgets it when it reboots"
	}

	fmt.Fprintln(w, path)
	t := control.NewTable(w)
	t.List("  Volume", fmt.Sprintf("%s, namespace %d, %s in blocks of %d bytes",
		cmp.Or(string(after.ID), "no identifier"), after.NamespaceID, units.FormatSize(after.Size), after.BlockSize))
	t.List("  Protection", protection)
	t.List("  Reserved by", holders...)
	t.List("  Registered", others...)
	t.List("  Removed", removed...)
	t.List("  Locked by", cmp.Or(after.LockHolder, "nobody on this host"))
	t.List("  Writes", control.DescribeDurability(after.Durability), control.DescribeLateWrites(after.LateWrites))
	_ = t.Flush()
	fmt.Fprintf(w, "\n%s\n", volumeAdvice(verb, after))
}

func volumeAdvice(verb string, v nvme.VolumeStatus) string {
	var holder nvme.Registrant
	paused := false
	for _, r := range v.Registrants {
		if paused = paused || r.Role == "paused"; r.Holder {
			holder = r
		}
	}
	reserves := v.Protection == control.ProtectionReservation
	switch {
	case verb == "take" && !reserves:
		return "A VM on this host may now use the volume.\nThe target has no reservations, so nobody was evicted: check other hosts yourself."
	case verb == "take":
		return `The volume is reserved for this host. Start or resume its VM here, or undo this with "volume release".`
	case holder.Holder && !holder.Ours:
		return "Another program has reserved the volume, and no sidecar will write it.\n" +
			`Release it with that program, or evict that program with "volume take".`
	case holder.Role == "grant":
		return `"volume take" has reserved the volume for one host. Start its VM there, or undo that with "volume release".`
	case v.LockHolder != "":
		return "A VM on this host is using the volume. Another VM waits until that one stops."
	case holder.Holder:
		return "A sidecar has reserved the volume. A new VM waits while that one lives, and takes over if it is dead.\n" +
			`"volume release" clears what a dead one left; "volume take" evicts even a live one.`
	case !reserves:
		return "No VM on this host is using the volume. The target has no reservations, so check other hosts yourself."
	case paused:
		return "The volume's VM is paused, or has migrated away. If another VM starts on the volume, that one cannot resume."
	}
	return "The volume is free."
}
