//go:build e2e

package lab

import (
	"fmt"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// faultPath is a port with a link of its own.
type faultPath struct {
	*rig.Port
	link  *rig.Link
	index int // among the sidecar's paths
	ana   string
}

// lose drops a share of the link's packets.
//
// A soft-RoCE device may never connect again once the kernel has refused its
// packets. So under RDMA the interface stays up, and its netem is only ever
// changed in place.
func (p *faultPath) lose(percent int) { p.link.Netem(fmt.Sprintf("loss %d%%", percent)) }

// cut stops all traffic on the link.
func (p *faultPath) cut() (mend func()) {
	if p.Transport == rig.RDMA {
		p.lose(100)
		return func() { p.lose(0) }
	}
	p.link.Down()
	return p.link.Up
}

func (r *faultRun) removePort(p *faultPath) {
	p.Down()
	r.untilLost(p)
	p.Up()
}

func (r *faultRun) cutLink(p *faultPath) {
	mend := p.cut()
	r.untilLost(p)
	mend()
}

func (r *faultRun) blipLink(p *faultPath) {
	mend := p.cut()
	r.linger()
	mend()
}

func (r *faultRun) losePackets(p *faultPath) {
	p.lose(1 + r.rng.IntN(20))
	r.linger()
	p.lose(0)
}

func (r *faultRun) flipANA(p *faultPath) {
	r.setANA(p, []string{"inaccessible", "change"}[r.rng.IntN(2)])
	r.linger()
	// A path that stays non-optimized leaves the I/O to the other one.
	r.setANA(p, []string{"optimized", "non-optimized"}[r.rng.IntN(2)])
}

func (r *faultRun) deleteDevice(*faultPath) {
	p := r.paths[0]
	p.link.DeleteRDMA()
	r.untilLost(p)
	p.link.AddRDMA()
}

func (r *faultRun) removePortsLong(*faultPath) {
	for _, p := range r.paths {
		p.Down()
	}
	r.watcher.UntilStuck(nvme.WaitPath)
	for _, p := range r.paths {
		p.Up()
	}
}

func (r *faultRun) untilLost(p *faultPath) {
	r.Until("a path to be lost", func(s control.Status) bool { return s.Paths[p.index].State != control.StateLive })
	r.linger()
}

func (r *faultRun) setANA(p *faultPath, state string) {
	p.ana = state
	p.SetANA(1, state)
}
