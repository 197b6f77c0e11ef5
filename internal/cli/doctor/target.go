package doctor

import (
	"context"
	"fmt"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// Targets checks each step of reaching each URL, how its volume is protected, and
// that URLs which name one namespace lead to one. It neither reads nor writes a namespace.
func Targets(transports nvmeof.Transports, urls []nvmeof.URL, o nvme.Options) Check {
	return func(ctx context.Context) (findings []Finding) {
		type name struct {
			subsystem string
			nsid      uint32
			volume    nvme.VolumeID
		}
		identities := map[name]string{}
		for _, u := range urls {
			o.Subsystem, o.NamespaceID, o.Volume = u.Subsystem, u.NamespaceID, u.Volume
			steps, info := reach(ctx, transports.Dialer(u), o)
			if info.Size > 0 {
				steps = append(steps, inspectVolume(ctx, transports.Dialer(u), u, o)...)
			}
			if n := (name{u.Subsystem, u.NamespaceID, u.Volume}); identities[n] == "" {
				identities[n] = info.Identity
			} else if info.Identity != "" && info.Identity != identities[n] {
				steps = append(steps, Finding{
					Name: "identity", Level: Failure,
					Detail: fmt.Sprintf("this is %s, but an earlier URL with the same name led to %s", info.Identity, identities[n]),
					Cure:   "use only paths to one namespace; give different subsystems different NQNs",
				})
			}
			findings = append(findings, within("target "+u.String(), steps...)...)
		}
		return findings
	}
}

// stepNames are those of nvme.Probe's steps, so that the one that fails has a name.
var stepNames = []string{"connection", "admission", "controller", "namespace", "I/O queue"}

func reach(ctx context.Context, d nvme.Dialer, o nvme.Options) (findings []Finding, _ block.Info) {
	add := func(level Level, detail string) {
		findings = append(findings, Finding{Name: stepNames[min(len(findings), len(stepNames)-1)], Level: level, Detail: detail})
	}
	info, err := nvme.Probe(ctx, d, o, func(step string) { add(OK, step) })
	if err != nil {
		add(Failure, err.Error()) // which names its own cure
		return findings, block.Info{}
	}
	disk := Finding{Name: "disk", Level: OK, Detail: units.FormatSize(info.Size) + ", " + info.Identity}
	if info.ReadOnly {
		disk.Detail += ", read-only"
	}
	findings = append(findings, disk)
	if info.BlockSize != 512 {
		findings = append(findings, Finding{
			Name: "block size", Level: Info,
			Detail: fmt.Sprintf("SeaBIOS and most existing images cannot use blocks of %d bytes", info.BlockSize),
			Cure:   "for those, serve it with --logical-block-size 512",
		})
	}
	return findings, info
}
