package nvme

import (
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// The simulation seldom hits the few commands that follow a target's reboot, so this
// test times its events by them. No VM may write again once another has, and a VM that
// is alone must go on.
func TestRandomEventsWhileTheOwnerRetakes(t *testing.T) {
	seeds := uint64(20)
	if os.Getenv("VBR_SOAK") != "" {
		seeds = 500
	}
	for seed := range seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := &retake{bed: reservable(t), alone: seed%2 == 0}
			r.Rand = rand.New(rand.NewPCG(seed, 0))
			r.play()
		})
	}
}

type retake struct {
	*bed
	alone      bool
	vms        []*contender // the owner comes first
	lastWriter *contender
}

type contender struct {
	*node
	displaced, paused, left bool
}

func (r *retake) play() {
	if r.oneIn(3) {
		r.options.HostID = machineHostID
	}
	owner := r.add("a", block.Client{})
	owner.completes(owner.send(write(0)), time.Minute)
	if !r.alone && r.oneIn(2) {
		r.add([]string{"b", "a2"}[r.IntN(2)], block.Client{}).send(write(4096))
		r.pass(5 * time.Second)
	}
	r.rebootTarget()
	for i := range 12 {
		if keys := fmt.Sprint(r.ns.Registrants()); r.oneIn(2) {
			r.runUntil(20*time.Second, func() bool { return fmt.Sprint(r.ns.Registrants()) != keys })
		} else {
			r.pass(r.upTo(5 * time.Second))
		}
		if c := r.vms[r.IntN(len(r.vms))]; !c.left {
			r.disturb(c, i)
		}
	}
	for i, c := range r.vms {
		if !c.left {
			r.finish(c, write(uint64(i+40)*4096))
		}
	}
	if r.failure != nil {
		r.t.Error(r.failure)
	}
}

func (r *retake) add(name string, client block.Client) *contender {
	c := &contender{node: r.node(name, 1+r.IntN(2))}
	for _, l := range c.links {
		l.changed = func(*vm) {
			if c.displaced {
				r.t.Errorf("%s wrote again after another VM", name)
			}
			if r.lastWriter != nil && r.lastWriter != c {
				r.lastWriter.displaced = true
			}
			r.lastWriter = c
		}
		l.delay = func(e *spec.SQE) time.Duration {
			if reservation := e.Opcode() > spec.IODataset && e.Opcode() != spec.OpFabrics; reservation && r.oneIn(6) {
				return r.upTo(4 * time.Second)
			}
			return 0
		}
	}
	c.start(client)
	r.vms = append(r.vms, c)
	return c
}

// withdraw cancels the VM's requests, as the back end does before it stops.
func (c *contender) withdraw() *contender {
	c.run(func() {
		c.cancel = true
		c.waiter.Wake()
	})
	c.runUntil(time.Minute, func() bool { return !c.cancel })
	return c
}

// freeze stops the sidecar. The target drops its controllers when their timeout has run out.
func (c *contender) freeze(d time.Duration) {
	if c.process.frozenUntil = c.now + d; d > DefaultKeepAlive {
		for _, l := range c.links {
			l.cut()
		}
	}
}

func (r *retake) disturb(c *contender, step int) {
	req := write(uint64(step+2) * 4096)
	switch event := r.IntN(9); {
	case event <= 1:
		if event == 1 {
			c.withdraw().terminate()
		}
		c.restart()
		c.paused = false
	case event == 2 && c.paused:
		c.resume()
		c.paused = false
	case event == 2:
		c.withdraw().run(func() { c.host.Stop() })
		c.paused = true
	case event == 3:
		c.freeze(r.upTo(time.Minute))
	case event == 4:
		c.links[r.IntN(len(c.links))].cut()
	case event <= 6 && r.alone:
		r.rebootTarget()
	case event <= 6 && len(r.vms) < 4:
		r.add(fmt.Sprintf("%cx%d", 'a'+r.IntN(3), step), block.Client{Migrated: r.oneIn(3)}).send(req)
	case event == 7 && c != r.vms[0]:
		c.withdraw().leave()
		c.crash()
		c.left = true
	case !c.paused:
		c.send(req)
	}
}

// finish gives the VM its chance to write, and then mostly clears the way for the next.
func (r *retake) finish(c *contender, req *block.Request) {
	if c.paused {
		c.resume()
	}
	c.send(req)
	if wrote := r.runUntil(100*time.Second, func() bool { return c.ended[req] != 0 }); r.alone && !wrote {
		r.t.Errorf("the only VM is held: %+v", c.host.Status().Writer)
	}
	if c != r.vms[0] || r.oneIn(2) {
		c.withdraw().leave()
	}
}
