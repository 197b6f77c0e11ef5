//go:build e2e

package lab

import (
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// faultRun is a loaded disk whose storage is being broken.
type faultRun struct {
	*faultrig.Disk
	t       *testing.T
	rng     *rand.Rand
	load    *faultrig.Load
	watcher *faultrig.Watcher

	subsystem        *rig.Subsystem
	namespace        *rig.Namespace
	paths            []*faultPath
	hostNQN, keyFile string
	queueLimit       int // the last that limitQueues set
}

// startFaultRun makes a subsystem with a path on each link, and loads it.
func startFaultRun(t *testing.T, seed uint64, links []*rig.Link, transports []rig.Transport) *faultRun {
	const size = 4 << 20
	r := &faultRun{t: t, rng: rand.New(rand.NewPCG(seed, 0)), subsystem: rig.NewSubsystem(t), queueLimit: int(seed % 3)}
	r.namespace = r.subsystem.AddNamespace(rig.NamespaceOptions{Size: size, Fillable: true})
	r.hostNQN, r.keyFile = r.subsystem.NQN+"-host", filepath.Join(rig.Dir(t), "secret")
	key := r.newKey()
	r.storeKey(key)
	r.subsystem.AllowHost(r.hostNQN, rig.Auth{Key: key})

	// Fences keep the time that follows from the keep-alive timeout.
	args := []string{"--keep-alive-tmo", "1", "--reconnect-delay", "100ms", "--io-timeout", "8", "--workers", "2"}
	args = append(args, "--on-enospc", "wait", "--hostnqn", r.hostNQN, "--dhchap-secret-file", r.keyFile)
	// These make a fault cheaper under emulation.
	args = append(args, "--queue-size", "16", "--poll", "never", "--rdma-device", links[0].Device)
	for i, link := range links {
		p := &faultPath{Port: r.subsystem.AddPort(transports[i], link.TargetIP), link: link.For(t), index: i, ana: "optimized"}
		r.paths, args = append(r.paths, p), append(args, "--target", p.URL())
		p.lose(0)
	}
	r.Disk = faultrig.Start(t, args...)
	r.untilMended()
	load := loadtest.Load{Seed: seed, Length: size, Depth: 4, MaxSize: 32 << 10}
	if rig.Provider() == rig.SoftIWARP {
		load.MaxSize = 4 << 10 // Writes fit in their capsules; docs/lab.md says why, under Limits.
	}
	r.load = r.StartLoad(load)
	// A load that is being abandoned waits for its requests.
	t.Cleanup(r.mendAfterFailure)
	r.watcher = r.load.Watch()
	r.watcher.Expect("the start", recoveryCauses...)
	return r
}

func (r *faultRun) mendAfterFailure() {
	if !r.t.Failed() {
		return
	}
	r.t.Logf("the status: %s", r.Status())
	r.t.Logf("the kernel's queue pairs:\n%s", rig.Try(r.t, "rdma", "resource", "show", "qp").Stdout)
	r.namespace.Stalling.Resume()
	for _, p := range r.paths {
		p.Up()
	}
}

// Until is the disk's, but gives up once the load or its watcher has failed.
func (r *faultRun) Until(what string, reached func(control.Status) bool) control.Status {
	r.t.Helper()
	return r.Disk.Until(what, func(s control.Status) bool {
		if r.load != nil {
			r.load.Check()
		}
		return reached(s)
	})
}

func (r *faultRun) linger() { time.Sleep(time.Duration(r.rng.IntN(250)) * time.Millisecond) }

func (r *faultRun) reconnect(p *faultPath) {
	before := r.Now()
	p.Down()
	p.Up()
	r.untilReconnected(p, before)
}

func (r *faultRun) untilReconnected(p *faultPath, before control.Status) {
	r.Until("a path to reconnect", func(s control.Status) bool {
		return s.Paths[p.index].State == control.StateLive && s.Paths[p.index].Reconnects > before.Paths[p.index].Reconnects
	})
}

// untilMended waits until the sidecar sees every path as it is.
func (r *faultRun) untilMended() {
	r.Until("every path to be back", func(s control.Status) bool {
		return !slices.ContainsFunc(r.paths, func(p *faultPath) bool {
			return s.Paths[p.index].State != control.StateLive || s.Paths[p.index].ANA != p.ana
		})
	})
}

// steadyUsage measures while every path stays up. On a busy machine the target's
// keep-alive timer may drop one by itself, and the figures would lack its queues.
func (r *faultRun) steadyUsage() faultrig.Usage {
	for {
		r.untilMended()
		reconnects := r.Now().Reconnects
		usage := r.Usage()
		if r.untilMended(); r.Now().Reconnects == reconnects {
			return usage
		}
	}
}
