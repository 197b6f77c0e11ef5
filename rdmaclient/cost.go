package rdmaclient

import (
	"math"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/cpucache"
)

// costs is what CopyAuto weighs, as measured on one device.
type costs struct {
	// These are in bytes that can be copied in the same time, from and to memory that is in no cache.
	command    int // with the bind and the revocation of its window
	descriptor int // a further window in a command

	coldCopy time.Duration // of a MiB, to pages that this process has never touched
}

const (
	timedCopy  = 256 * units.KiB // also the most that anything is taken to cost
	costRounds = 3               // of which the best counts
)

// copyBelow is the length under which a command in place costs more for each byte than
// a copy, which needs commands too.
func (c costs) copyBelow(largestCopy int) int {
	return c.command * largestCopy / (c.command + largestCopy)
}

// measureCosts leaves them at zero, which copies nothing, if it fails.
func (t *tester) measureCosts() {
	cold, copying, err := timeCopies()
	if err != nil {
		return
	}
	inBytes := func(batch time.Duration) int { return int(min(timedCopy*batch/loopbackBatch/copying, timedCopy)) }
	_ = t.loopbackTest(Direct, func(r *testbed) error {
		trial := costTrial{testbed: r, targetRevokes: t.revokedFlag != 0}
		commands, binds, err := trial.measure()
		if err == nil {
			t.costs = costs{inBytes(commands), inBytes(binds), cold * (units.MiB / timedCopy)}
		}
		return err
	})
}

// timeCopies times the first copy into new shared memory, and the best of the later ones.
func timeCopies() (first, later time.Duration, err error) {
	fd, mem, err := sharedMemory(2*timedCopy, 0)
	if err != nil {
		return 0, 0, err
	}
	defer unix.Close(fd)
	defer unix.Munmap(mem) //nolint:errcheck // it is our own mapping
	from, to := mem[:timedCopy], mem[timedCopy:]
	clear(from)
	once := func() time.Duration {
		start := time.Now()
		copy(to, from)
		return max(time.Since(start), 1)
	}
	first, later = once(), math.MaxInt64
	for range costRounds {
		cpucache.Evict(mem)
		later = min(later, once())
	}
	return first, later, nil
}

// costTrial plays both sides of batches of small reads.
type costTrial struct {
	*testbed
	targetRevokes bool
	batch         [loopbackBatch]verbs.Window
}

var trialSpan = span{0, 512}

// measure returns the time for a batch of commands, and for one of windows alone.
func (r *costTrial) measure() (commands, binds time.Duration, err error) {
	for i := 0; i < len(r.batch) && r.windows && err == nil; i++ {
		r.batch[i], err = r.near.NewWindow()
	}
	if commands, err = bestTime(err, r.commands); !r.windows {
		return commands, 0, err
	}
	binds, err = bestTime(err, r.bindAndRevoke)
	return commands, binds, err
}

// bestTime runs what prepare returns, unless there has been an error.
func bestTime(err error, prepare func() (run func() error)) (time.Duration, error) {
	best := time.Duration(math.MaxInt64)
	for i := 0; i < costRounds && err == nil; i++ {
		run, start := prepare(), time.Now()
		err = run()
		best = min(best, time.Since(start))
	}
	return best, err
}

// next makes the batch's ith window the testbed's, and returns its bind and its revocation.
func (r *costTrial) next(i int) (bind, revoke verbs.SendWR) {
	r.window = r.batch[i]
	bind = r.bindWork(trialSpan, verbs.RemoteWrite)
	r.batch[i] = r.window
	return bind, verbs.SendWR{Op: verbs.OpInvalidate, Key: r.window.Key}
}

func (r *costTrial) bindAndRevoke() func() error {
	var work []verbs.SendWR
	for i := range r.batch {
		bind, revoke := r.next(i)
		work = append(work, bind, revoke)
	}
	return func() error { return r.run(r.near, work...) }
}

func (r *costTrial) commands() func() error {
	var receives []verbs.Receive
	var commands, responses, revocations []verbs.SendWR
	for i := range r.batch {
		response := r.message(verbs.OpSend, 0)
		if r.windows {
			bind, revoke := r.next(i)
			if commands = append(commands, bind); r.targetRevokes {
				response = r.message(verbs.OpSendInvalidate, revoke.Key)
			} else {
				revocations = append(revocations, revoke)
			}
		}
		receives = append(receives, verbs.Receive{SGE: r.own.sge(r.own.mem[loopbackBytes+page/2:])})
		commands = append(commands, r.message(verbs.OpSend, 0))
		responses = append(responses, r.transfer(verbs.OpWrite, trialSpan), response)
	}
	return func() error {
		err := r.deliver(r.near, r.far, receives, commands)
		if err == nil {
			err = r.deliver(r.far, r.near, receives, responses)
		}
		if err == nil && len(revocations) > 0 {
			err = r.run(r.near, revocations...)
		}
		return err
	}
}

func (r *testbed) deliver(from, to verbs.QueuePair, receives []verbs.Receive, work []verbs.SendWR) error {
	err := to.Post(receives, nil)
	if err == nil {
		err = r.run(from, work...)
	}
	for i := 0; i < len(receives) && err == nil; i++ {
		_, err = r.wait(to)
	}
	return err
}
