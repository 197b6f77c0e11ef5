// Package block is the contract between the half of the sidecar that talks to a
// VM and the half that talks to storage.
//
// A [Device] is a disk, and is safe for concurrent use. Each worker opens one
// [Queue] on it and runs this loop, on one goroutine:
//
//	for {
//		q.Submit(fetch())
//		publish(done[:q.Poll(done)])
//		if idle {
//			sleep(q.Arm()) // until the Waiter has news
//		}
//	}
package block

import (
	"context"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// Info describes a disk. Only Size changes, and it only grows.
type Info struct {
	// Identity is the same whenever this disk is opened, and differs between
	// disks. It keeps a restarted process from serving a VM the wrong one.
	Identity string

	Size              uint64 // in bytes, a multiple of BlockSize
	BlockSize         uint32 // a power of two, at least 512
	PhysicalBlockSize uint32 // a power of two, at least BlockSize
	OptimalIOSize     uint32 // in bytes; 0 if unknown

	// The most bytes in one request; 0 where the operation is unsupported.
	// Reads and writes have no limit.
	MaxDiscard, MaxWriteZeroes uint64
	// SplitsRanges says that the device takes longer ones too, from a client that
	// ignores those limits.
	SplitsRanges bool
	// DiscardAlignment is the unit in which space is freed; 0 if unknown.
	DiscardAlignment uint32

	ReadOnly  bool
	MaxQueues int // how many may be open at once; 0 for any number
}

// Device is a disk.
type Device interface {
	Info() Info
	// OpenQueue returns a queue for one worker, which sleeps in w.
	OpenQueue(w Waiter) (Queue, error)
	// Close releases the disk, after its queues have been closed.
	Close() error
}

// Queue carries one worker's requests. No method blocks, and none is called
// concurrently. Requests complete in any order, each exactly once.
type Queue interface {
	// Submit takes any number of requests. It does not keep the slice.
	Submit(reqs []*Request)
	// Poll does pending work, fills done with finished requests and returns
	// their number. Nothing touches a returned request's memory again. The
	// worker calls it after every Submit, Cancel and wake-up, even with no
	// request open.
	Poll(done []*Request) int
	// Arm prepares for sleep, and returns the longest that the worker may sleep
	// if the Waiter stays quiet: 0 to poll again at once, or Forever.
	Arm() time.Duration
	// Cancel hurries the open requests that match. Poll returns them soon,
	// with their true result or with ErrCanceled, even if storage is down.
	Cancel(match func(*Request) bool)
	// Close releases the queue, once no request is open.
	Close() error
}

// Drainer is a Queue that delays requests by choice, as a rate limit does.
type Drainer interface {
	// Drain stops delaying the requests that are open now. The worker calls it,
	// and then Poll, when a frozen VM or an exit waits for them.
	Drain()
}

// Forever is the sleep of a queue that has no deadline.
const Forever = time.Duration(1<<63 - 1)

// Waiter is where a worker sleeps.
type Waiter interface {
	// Watch ends a sleep whenever fd becomes readable, or writable if asked. It
	// is edge-triggered: new data wakes the worker, unread data does not.
	Watch(fd int, writable bool) error
	// Unwatch undoes Watch. Call it before closing fd.
	Unwatch(fd int)
	// Wake ends the current or the next sleep. Any goroutine may call it, at
	// any time.
	Wake()
}

// MemoryUser is a Device that prepares guest memory for I/O.
type MemoryUser interface {
	// AddMemory is called before any request names the region. The front end
	// waits meanwhile, with the VM frozen.
	AddMemory(r *guestmem.Region) error
	// RemoveMemory is called when no open request names the region, and before
	// it is unmapped.
	RemoveMemory(r *guestmem.Region)
}

// Starter is a Device that needs to know when a VM is using it.
type Starter interface {
	// Start is called before the first ring starts. It may block briefly.
	Start() error
	// Stop is called after the last ring has stopped, with no request open.
	Stop()
}

// Resizer is a Device that can grow.
type Resizer interface {
	// Resized yields a value after Info().Size has changed. It has one reader.
	Resized() <-chan struct{}
}

// Fencer is a Device on which a write can land after its request has ended, or
// its process has. It keeps such a write from landing on top of a later one by
// holding the later one back, behind a fence.
type Fencer interface {
	// Run names this process's use of the disk, and is never 0. Whoever keeps a
	// record of open requests for the next process stores it there.
	Run() uint64
	// Recovered says that every request that the named run left open has been
	// submitted again with the Replay flag. After a crash a device holds all
	// writes until it hears this, or until the old ones can no longer land.
	Recovered(run uint64)
	// Settle waits until no fence is left, so that another host can take over
	// the disk.
	Settle(ctx context.Context) error
}
