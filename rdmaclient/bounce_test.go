package rdmaclient

import (
	"bytes"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// fill has the target hold as many of the largest copies as the queue can be made to take.
func (l *link) fill(most int) (calls []call, buffers [][]byte) {
	for len(calls) < most {
		buf := make([]byte, l.Limits().CopyBytes)
		c := command(uint16(len(calls)), nvme.Copy, false, []nvme.Piece{{Data: buf}})
		if !l.Submit(c) {
			if l.settle(); !l.Submit(c) {
				break
			}
			l.sleep() // a worker would have been asleep
		}
		l.Flush()
		got, err := l.far.next()
		l.must(err)
		calls, buffers = append(calls, got), append(buffers, buf)
	}
	return calls, buffers
}

var deepQueue = nvme.QueueSpec{ID: 1, Size: 128, CapsuleBytes: 4096, Descriptors: 1}

func TestPoolsGrowUnderPressure(t *testing.T) {
	f := newFixture(t).start(Options{})
	first, l := f.dial(), f.dialQueue(deepQueue)
	if s := f.client.Status(); s.PoolBytes != firstPool+poolRun || l.Limits().CopyBytes != first.Limits().CopyBytes {
		t.Fatalf("status %+v", s)
	}
	calls, buffers := l.fill(100)
	if len(calls) != maxQueuePools/poolRun {
		t.Fatalf("the queue took %d copies", len(calls))
	}
	for i, c := range calls {
		l.must(l.far.transfer(verbs.OpWrite, c.ranges, bytes.Repeat([]byte{byte(i)}, poolRun)))
	}
	for i, c := range calls {
		l.answer(c)
		if l.must(l.finish().Err); bytes.Count(buffers[i], []byte{byte(i)}) != poolRun {
			t.Errorf("command %d got another's data", i)
		}
	}

	// The fixture checks that a pool which arrives after its queue's end is released.
	closing := f.dial()
	resume := f.stall()
	for i := range 2 {
		closing.Submit(command(uint16(i), nvme.Copy, false, []nvme.Piece{{Data: buffers[i]}}))
	}
	closing.hangUp()
	resume()
}

func TestPoolsGrowIntoWhatGuestMemoryCannotUse(t *testing.T) {
	for name, tc := range map[string]struct {
		limit       uint64
		opts        Options
		least, most uint64
	}{
		"8 MiB":                {8 * mib, Options{}, 2 * mib, 5 * mib},
		"the VM and 32 MiB":    {1024*mib + reserve, Options{}, 12 * mib, 17 * mib},
		"nothing is pinned":    {1024 * mib, Options{Modes: []Mode{Bounce}}, 48 * mib, 48 * mib},
		"a smaller pin budget": {1024 * mib, Options{PinBudget: 512 * mib}, 48 * mib, 48 * mib},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t).with(limit(tc.limit))
			f.nic.LazyPins = true
			f.start(tc.opts)
			for range 3 {
				f.dialQueue(deepQueue).fill(100)
			}
			if got := f.settle().PoolBytes; got < tc.least || got > tc.most {
				t.Errorf("the pools have %d KiB", got>>10)
			}
		})
	}
}

func TestWithoutALimitEveryQueueTakesTheLargestCopies(t *testing.T) {
	f := newFixture(t)
	f.nic.LazyPins = true
	f.start(Options{})
	for i := range 30 {
		if l := f.dialQueue(nvme.QueueSpec{ID: 1, Size: 1024, CapsuleBytes: 4096, Descriptors: 16}); l.Limits().CopyBytes != poolRun {
			t.Fatalf("queue %d has limits %+v", i, l.Limits())
		}
	}
}
