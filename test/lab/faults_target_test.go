//go:build e2e

package lab

import (
	"fmt"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func (r *faultRun) rebuildTarget(*faultPath) {
	r.subsystem.Destroy()
	r.UntilLive(0)
	r.linger()
	r.subsystem.Rebuild()
}

// disableNamespace has nvmet answer Internal Path Error, without Do Not Retry. It
// must end within the I/O timeout, after which requests rightly fail.
func (r *faultRun) disableNamespace(*faultPath) {
	before := r.Now()
	r.namespace.Disable()
	r.Until("a command to be refused or held", func(s control.Status) bool {
		return s.Retries > before.Retries || s.State == control.StateWaiting
	})
	r.namespace.Enable()
}

// limitQueues goes through 1, 2 and 3 I/O queues in turn. A controller wants four.
func (r *faultRun) limitQueues(p *faultPath) {
	const nvmetDefault = 128
	r.queueLimit = r.queueLimit%3 + 1
	r.grantQueues(r.queueLimit)
	rig.Eventually(r.t, fmt.Sprint("the path to make do with ", r.queueLimit, " I/O queues"), func() bool {
		n := p.Connections()
		if r.queueLimit == 1 {
			return n == 4 // a second controller has the control queue
		}
		return n >= 2 && n <= 1+r.queueLimit
	})
	r.load.Advance(30)
	r.grantQueues(nvmetDefault)
}

// grantQueues waits for the reconnect that nvmet forces on every path.
func (r *faultRun) grantQueues(count int) {
	before := r.Now()
	r.subsystem.Set("attr_qid_max", count)
	for _, p := range r.paths {
		r.untilReconnected(p, before)
	}
}

func (r *faultRun) hangDisk(*faultPath) {
	r.stall()
	r.linger()
	r.namespace.Stalling.Resume()
}

// stall returns once a request has been waiting since the disk hung.
func (r *faultRun) stall() {
	r.namespace.Stalling.Stall()
	rig.Eventually(r.t, "the disk to catch a command", func() bool {
		r.load.Check()
		return r.namespace.Stalling.Busy() && r.load.Age() > 200*time.Millisecond
	})
}

func (r *faultRun) hangDiskPastTimeout(*faultPath) {
	before := r.Now()
	r.stall()
	r.Until("a command to time out", func(s control.Status) bool { return s.Timeouts > before.Timeouts })
	r.linger()
	r.namespace.Stalling.Resume()
}

func (r *faultRun) hangDiskLong(*faultPath) {
	r.stall()
	r.watcher.UntilStuck(nvme.WaitTarget)
	r.namespace.Stalling.Resume()
}

// holdWritesLong keeps writes in the target after their controller is lost, while
// their retries pass. Sooner or later the load writes to the same blocks again. If
// no fence held that write, the old one would undo it at the end.
func (r *faultRun) holdWritesLong(*faultPath) {
	disk := r.namespace.Stalling
	for fenced := false; !fenced; {
		before := r.Now()
		r.stall()
		disk.Overtake()
		// What was caught times out, unless a late keep-alive ends its controller first.
		r.Until("the controller to be replaced", func(s control.Status) bool { return s.Reconnects > before.Reconnects })
		r.untilMended()
		r.load.Advance(30)
		// The disk may have caught nothing but reads.
		if fenced = r.fenceOutlasts(2 * time.Second); fenced {
			r.watcher.UntilStuck(nvme.WaitFence)
		}
		disk.Resume()
	}
}

// fenceOutlasts tells whether some fence stands throughout that time.
func (r *faultRun) fenceOutlasts(period time.Duration) bool {
	start := time.Now()
	return len(r.Until("the fences to end or last", func(s control.Status) bool {
		return len(s.Fences) == 0 || time.Since(start) > period
	}).Fences) > 0
}

func (r *faultRun) fillPool(*faultPath) { r.withFullPool(r.linger) }

func (r *faultRun) fillPoolLong(*faultPath) {
	r.withFullPool(func() { r.watcher.UntilStuck(nvme.WaitSpace) })
}

// withFullPool has nvmet answer writes with Capacity Exceeded and Do Not Retry.
func (r *faultRun) withFullPool(during func()) {
	// The flag outlives the last full pool by a few seconds, so it is not proof enough.
	before := r.Now()
	r.namespace.Stalling.Fill()
	r.Until("writes to wait for space", func(s control.Status) bool { return s.Full && s.Retries > before.Retries })
	during()
	r.namespace.Stalling.Free()
}
