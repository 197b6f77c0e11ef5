package doctor

import (
	"context"
	"fmt"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// inspectVolume says how the volume at u is named and protected, and who holds it.
func inspectVolume(ctx context.Context, d nvme.Dialer, u nvmeof.URL, o nvme.Options) []Finding {
	v, err := nvme.InspectVolume(ctx, d, o)
	if err != nil {
		return []Finding{{Name: "one writer", Level: Failure, Detail: err.Error()}}
	}
	durability := Finding{Name: "writes", Level: OK, Detail: control.DescribeDurability(v.Durability) + "\n" + control.DescribeLateWrites(v.LateWrites)}
	if v.Durability == "flush" {
		durability.Cure = "if the target is known to honour FUA, --fua trust saves those flushes"
	}
	return []Finding{checkIdentifier(u, v), checkProtection(v, o.SingleWriter), checkHolder(u, v), durability}
}

func checkIdentifier(u nvmeof.URL, v nvme.VolumeStatus) Finding {
	f := Finding{Name: "identifier", Level: OK, Detail: string(v.ID)}
	switch {
	case v.ID == "":
		f.Level, f.Detail = Warning, "the namespace has no UUID, NGUID or EUI-64, so another volume that takes its number cannot be told from it"
		f.Cure = "give it a UUID on the target, and name it by the URL that discover --by-id prints"
	case u.Volume == "":
		u.NamespaceID, u.Volume = 0, v.ID
		f.Level, f.Detail, f.Cure = Info, f.Detail+", which the URL does not name", "so that no other volume can take its place, use "+u.String()
	}
	return f
}

func checkProtection(v nvme.VolumeStatus, mode nvme.SingleWriter) Finding {
	f := Finding{Name: "one writer", Level: OK, Detail: control.DescribeProtection(v.Protection)}
	switch {
	case mode == nvme.SingleWriterOff:
		f.Level, f.Detail = Info, control.DescribeProtection(control.ProtectionNone)+", as --single-writer off asks"
	case v.Protection != control.ProtectionReservation:
		f.Level, f.Detail = Warning, "the namespace has no reservations: "+f.Detail
		f.Cure = "turn reservations on at the target (Linux 6.13 and later: resv_enable, which nvmet-export sets), or let only one host connect"
		if mode == nvme.SingleWriterRequire {
			f.Level = Failure
		}
	}
	return f
}

func checkHolder(u nvmeof.URL, v nvme.VolumeStatus) Finding {
	f := Finding{Name: "holder", Level: Info}
	var lines []string
	if v.LockHolder != "" {
		lines = append(lines, "locked by "+v.LockHolder)
	}
	for _, r := range v.Registrants {
		if !r.Holder {
			lines = append(lines, "registered: "+r.Description)
			continue
		}
		lines = append(lines, "reserved by "+r.Description)
		if !r.Ours {
			f.Level = Warning
			f.Cure = fmt.Sprintf("no VM can write until that program releases it, or you evict it with: vhost-blk-rdma volume take %v", u)
		}
	}
	if f.Detail = strings.Join(lines, "\n"); lines == nil {
		f.Level, f.Detail = OK, "nobody"
		if v.Protection != control.ProtectionReservation {
			f.Detail = "nobody on this host"
		}
	}
	return f
}
