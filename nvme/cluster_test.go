package nvme

import (
	"bytes"
	"context"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// machineHostID is a value for --hostid, which all sidecars of a test then share.
const machineHostID = "8f6c1e2a-0b7d-4c55-9a31-5d2e7f40c1ab"

// node is one of several sidecars in a scripted test. Its worker runs all the time.
type node struct {
	*bed
	pending []*block.Request
	cancel  bool
	gone    bool   // its VM is
	token   uint64 // its VM's
}

// newVolume is a bed with no sidecar of its own, and a namespace as described. It has
// the profile's limits, whatever its personality.
func newVolume(t *testing.T, p faketarget.Personality, like faketarget.Namespace) *bed {
	b := newBed(t)
	like.Size, like.UUID = 1<<30, simVolume
	b.subsystem.Personality, b.ns = p, b.subsystem.AddNamespace(like)
	return b
}

func reservable(t *testing.T) *bed {
	return newVolume(t, profile.Personality, faketarget.Namespace{Reservations: true})
}

// watchable is for tests of what only nvmet does: it shows whether a lost controller has ended.
func watchable(t *testing.T) *bed {
	return newVolume(t, faketarget.Linux, faketarget.Namespace{Reservations: true})
}

func lockOnly(t *testing.T) *bed { return newVolume(t, profile.Personality, faketarget.Namespace{}) }

// node prepares a sidecar. The first letter of its name is its host.
func (b *bed) node(name string, paths int) *node {
	core, logs := observer.New(zap.InfoLevel)
	n := &node{bed: &bed{
		world: b.world, t: b.t, subsystem: b.subsystem, ns: b.ns, logs: logs, options: b.options,
		ended: map[*block.Request]instant{}, process: &process{world: b.world},
	}}
	o := &n.options
	o.HostNQN, o.LockDir, o.StateFile, o.Name, o.Logger = testHost+name[:1], name[:1], name, name+".sock", zap.New(core)
	for i := range paths {
		n.links = append(n.links, newLink(b.world, b.subsystem, name+string(rune('0'+i)), "rdma"))
	}
	b.t.Cleanup(func() { n.process.kill() })
	return n
}

// boot starts a sidecar with one path, and a new VM on it.
func (b *bed) boot(name string) *node { return b.node(name, 1).start(block.Client{}) }

func (n *node) connect() *node {
	n.t.Helper()
	if err := n.tryOpen(); err != nil {
		n.t.Fatal(err)
	}
	return n
}

func (n *node) start(c block.Client) *node {
	n.t.Helper()
	n.connect().attach(c)
	queue, waiter := n.queue, n.waiter
	n.process.Go(func() {
		var done [8]*block.Request
		for {
			queue.Submit(n.pending)
			if n.pending = nil; n.cancel {
				n.cancel = false
				queue.Cancel(func(*block.Request) bool { return true })
			}
			count := queue.Poll(done[:])
			for _, req := range done[:count] {
				n.ended[req] = n.now
			}
			if count == 0 && n.pending == nil && !n.cancel {
				waiter.Sleep(queue.Arm())
			}
		}
	})
	return n
}

// attach starts a VM on a sidecar that is running.
func (n *node) attach(c block.Client) {
	c.Gone, c.SetToken = func() bool { return n.gone }, func(token uint64) { n.token = token }
	n.run(func() { n.host.Attach(c) })
	n.resume()
}

// restart follows a crash or an exit, with the VM still attached.
func (n *node) restart() *node {
	n.t.Helper()
	run := n.host.Run()
	n.crash()
	return n.start(block.Client{Resumed: true, Run: run, Token: n.token})
}

func (n *node) resume() {
	n.run(func() {
		if err := n.host.Start(); err != nil {
			n.fail("start: %v", err)
		}
	})
}

func (n *node) pause() {
	n.run(func() {
		_ = n.host.Settle(context.Background())
		n.host.Stop()
	})
}

// leave is the end of a running VM.
func (n *node) leave() {
	n.run(func() {
		n.host.Detach(false)
		n.host.Stop()
	})
}

// terminate is SIGTERM under a running VM.
func (n *node) terminate() {
	n.run(func() {
		n.host.Detach(true)
		n.host.Stop()
		_ = n.host.Close()
	})
}

func filled(offset uint64, value byte) *block.Request {
	req := write(offset)
	copy(req.Segments[0].Data, bytes.Repeat([]byte{value}, int(req.Length)))
	return req
}

func (n *node) send(req *block.Request) *block.Request {
	n.pending = append(n.pending, req)
	n.waiter.Wake()
	return req
}

func (w *world) pass(d time.Duration) { w.runUntil(d, func() bool { return false }) }

// completes wants a request to succeed within so long, and returns how long it took.
func (n *node) completes(req *block.Request, limit time.Duration) time.Duration {
	n.t.Helper()
	start := n.now
	if !n.runUntil(limit, func() bool { return n.ended[req] != 0 }) || req.Err != nil {
		n.t.Fatalf("the %v did not succeed within %v: %v, %v; %+v", req.Op, limit, req.Err, n.failure, n.host.Status())
	}
	return n.now - start
}

func (n *node) writes(value byte) {
	n.t.Helper()
	n.completes(n.send(filled(0, value)), time.Second)
}

// waits wants a request to stay open for so long.
func (n *node) waits(req *block.Request, d time.Duration) {
	n.t.Helper()
	if n.pass(d); n.ended[req] != 0 || n.failure != nil {
		n.t.Fatalf("the %v ended (%v, %v); %+v", req.Op, req.Err, n.failure, n.host.Status())
	}
}

func (n *node) wantWriter(state, problem string) {
	n.t.Helper()
	if w := n.host.Status().Writer; w.State != state || !bytes.Contains([]byte(w.Problem), []byte(problem)) || problem == "" && w.Problem != "" {
		n.t.Errorf("want the state %s and the problem %q, got %+v", state, problem, w)
	}
}

// strand leaves a write inside the target, and returns a function that lets it land.
func (n *node) strand(req *block.Request) (land func()) {
	n.t.Helper()
	for _, l := range n.links {
		l.hanging = true
	}
	n.send(req)
	n.pass(10 * time.Millisecond)
	for _, l := range n.links {
		l.hanging = false
		for _, c := range l.conns {
			for _, a := range c.pending {
				if !a.done && !c.control && c.queue.ID() != 0 {
					a.done = true
					land = func() {
						c.queue.Execute(&a.entry, a.data)
						n.deliverEvents()
					}
				}
			}
		}
	}
	if land == nil {
		n.t.Fatal("the write is not in the target")
	}
	return land
}

func (b *bed) wantBlock(value byte) {
	b.t.Helper()
	if got := b.ns.Read(0, 512)[0]; got != value {
		b.t.Errorf("the block holds %q, want %q", got, value)
	}
}

func (b *bed) rebootTarget() {
	b.subsystem.PowerLoss()
	for _, l := range b.world.links {
		l.cut()
	}
}

// operate runs a volume command on a host.
func (b *bed) operate(host string, act func(*volumeAdmin) error) (status VolumeStatus, err error) {
	n := b.node(host+"-admin", 1)
	n.run(func() {
		status, err = administer(context.Background(), n.process, simDialer{n.links[0], n.process}, n.options, act)
	})
	return status, err
}

// eachProtection runs a test with a rival on the same host and with one on another.
func eachProtection(t *testing.T, test func(t *testing.T, b *bed, rival string)) {
	t.Run("lock", func(t *testing.T) { test(t, lockOnly(t), "a2") })
	t.Run("reservation", func(t *testing.T) { test(t, reservable(t), "b") })
	t.Run("both", func(t *testing.T) { test(t, reservable(t), "a2") })
	t.Run("one host ID", func(t *testing.T) {
		b := reservable(t)
		b.options.HostID = machineHostID
		test(t, b, "b")
	})
}
