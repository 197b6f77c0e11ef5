package frontend

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// ErrFull means that a queue has too few free descriptors for now.
var ErrFull = errors.New("the queue is full")

// Queue is one virtqueue, as a guest's driver works it. One goroutine at a time
// may use it, whatever others do to the VM meanwhile. Submit, Kick and Poll do
// not allocate.
type Queue struct {
	ring
	vm    *VM
	index int

	kickFD, callFD, errFD int
	waiter                *Waiter // made on the first Wait

	indirect, eventIdx bool
	frameArea          Buffer
	frames             []frame
	tables             []Buffer // an indirect table for each head
	chain              []Desc   // scratch

	requests []*Request // the open ones, by head
	next     []uint16   // links chains and the free list, out of the backend's reach
	freeHead uint16
	free     int
	open     int

	availFlags uint16
	availIndex uint16 // with what is not yet published
	published  uint16
	usedIndex  uint16 // up to which Poll has read

	base uint16 // where the backend goes on after a stop; under VM.mu
}

// queueMemory is the most guest memory that newQueue takes.
func queueMemory(o Options) int {
	return o.QueueSize*(descSize+2+8+frameSize+tableSize(o)) + 2*pageSize
}

func tableSize(o Options) int { return roundUp((o.MaxSegments+2)*descSize, frameSize) }

func newQueue(vm *VM, index int) (*Queue, error) {
	size := vm.options.QueueSize
	q := &Queue{
		vm: vm, index: index,
		indirect: vm.features&FeatureIndirect != 0, eventIdx: vm.features&FeatureEventIdx != 0,
		requests: make([]*Request, size), next: make([]uint16, size),
		chain: make([]Desc, 0, vm.options.MaxSegments+2),
	}
	var err error
	if q.ring, err = newRing(vm.memory, size); err != nil {
		return nil, err
	}
	if q.frameArea, err = vm.memory.Alloc(size*frameSize, cacheLinePair); err != nil {
		return nil, err
	}
	q.frames = view[frame](q.frameArea.Data)
	for q.indirect && len(q.tables) < size {
		table, err := vm.memory.Alloc(tableSize(vm.options), frameSize)
		if err != nil {
			return nil, err
		}
		q.tables = append(q.tables, table)
	}
	q.reset(vm.options.StartIndex)

	var errs [3]error
	for i, fd := range []*int{&q.kickFD, &q.callFD, &q.errFD} {
		*fd, errs[i] = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	}
	if err := cmp.Or(errs[:]...); err != nil {
		q.close()
		return nil, fmt.Errorf("create the events of queue %d: %w", index, err)
	}
	return q, nil
}

// reset empties the ring and forgets its requests.
func (q *Queue) reset(index uint16) {
	clear(q.requests)
	for i := range q.next {
		q.next[i] = uint16(i + 1)
	}
	q.freeHead, q.free, q.open = 0, len(q.next), 0
	q.availIndex, q.published, q.usedIndex, q.base = index, index, index, index
	q.usedHead.Store(uint32(index) << 16)
	q.availEvent.Store(uint32(index))
	q.usedEvent.Store(uint32(index))
	q.disarm()
	q.storeAvail()
}

func (q *Queue) close() {
	if q.waiter != nil {
		q.waiter.Close()
	}
	closeFDs(q.kickFD, q.callFD, q.errFD)
}

// Open is the number of requests that Poll has yet to return.
func (q *Queue) Open() int { return q.open }

// Submit frames a request as Linux does. The backend sees it after Kick.
func (q *Queue) Submit(r *Request) error {
	if q.free == 0 {
		return ErrFull
	}
	head := q.freeHead
	f, addr := &q.frames[head], q.frameArea.Addr+uint64(head)*frameSize
	f.kind, f.sector, f.status = uint32(r.Type), r.Offset/SectorSize, StatusUnset

	// An indirect chain is built in place.
	chain := q.chain[:0]
	inTable := q.indirect && len(r.Buffers)+2 <= cap(q.chain)
	if inTable {
		chain = view[Desc](q.tables[head].Data)[:0]
	}
	chain = append(chain, Desc{addr, HeaderSize, DescNext, 1})
	flags := uint16(DescNext)
	switch r.Type {
	case TypeRead, TypeGetID:
		flags |= DescWrite
	case TypeDiscard, TypeWriteZeroes:
		f.sector, f.rangeSector, f.rangeSectors, f.rangeFlags = 0, f.sector, uint32(r.Length/SectorSize), 0
		if r.Unmap {
			f.rangeFlags = 1
		}
		chain = append(chain, Desc{addr + frameRangeOffset, frameRangeSize, DescNext, 2})
	default:
	}
	for i := range r.Buffers {
		b := &r.Buffers[i]
		chain = append(chain, Desc{b.Addr, uint32(len(b.Data)), flags, uint16(len(chain) + 1)})
	}
	chain = append(chain, Desc{addr + frameStatusOffset, 1, DescWrite, 0})

	r.raw = false
	if !inTable {
		return q.link(r, chain)
	}
	q.desc[head] = Desc{q.tables[head].Addr, uint32(len(chain) * descSize), DescIndirect, 0}
	q.take(r, head, 1)
	return nil
}

// Post submits a chain that the caller has framed. It sets the descriptors'
// Next fields and flags, and of r it uses only the Tag.
func (q *Queue) Post(r *Request, chain ...Desc) error {
	r.raw = true
	return q.link(r, chain)
}

// link copies a chain into free descriptors of the ring.
func (q *Queue) link(r *Request, chain []Desc) error {
	if len(chain) == 0 || len(chain) > len(q.desc) {
		return fmt.Errorf("a chain of %d descriptors does not fit a ring of %d", len(chain), len(q.desc))
	}
	if len(chain) > q.free {
		return ErrFull
	}
	at := q.freeHead
	for _, d := range chain[:len(chain)-1] {
		q.desc[at] = Desc{d.Addr, d.Len, d.Flags | DescNext, q.next[at]}
		at = q.next[at]
	}
	q.desc[at] = chain[len(chain)-1]
	q.take(r, at, len(chain))
	return nil
}

// take gives r the first n free descriptors, which end with last, and offers it.
func (q *Queue) take(r *Request, last uint16, n int) {
	r.head, r.descs, r.open = q.freeHead, uint16(n), true
	q.requests[r.head] = r
	q.freeHead = q.next[last]
	q.free -= n
	q.open++
	q.Offer(r.head)
}

// Offer adds any head to the available ring, for the next Kick.
func (q *Queue) Offer(head uint16) {
	q.avail[int(q.availIndex)&(len(q.avail)-1)] = head
	q.availIndex++
}

// SetDesc overwrites a descriptor of the ring, in use or not.
func (q *Queue) SetDesc(i uint16, d Desc) { q.desc[i] = d }

// SetAvailIndex publishes any available index, and notifies the backend.
func (q *Queue) SetAvailIndex(index uint16) {
	q.availIndex, q.published = index, index
	q.storeAvail()
	q.Notify()
}

// AvailIndex counts the heads offered so far.
func (q *Queue) AvailIndex() uint16 { return q.availIndex }

// UsedIndex counts the backend's completions. Any goroutine may call it.
func (q *Queue) UsedIndex() uint16 { return uint16(q.usedHead.Load() >> 16) }

// Areas are the ring's three parts in guest memory.
func (q *Queue) Areas() (desc, avail, used Buffer) { return q.descArea, q.availArea, q.usedArea }

func (q *Queue) storeAvail() { q.availHead.Store(uint32(q.published)<<16 | uint32(q.availFlags)) }

// Kick publishes what was submitted, and notifies the backend if it asks for that.
func (q *Queue) Kick() {
	old, now := q.published, q.availIndex
	if old == now {
		return
	}
	// Publish first, then read the backend's wish: reversed, a backend that is
	// going to sleep could miss these requests.
	q.published = now
	q.storeAvail()
	if q.eventIdx {
		if now-uint16(q.availEvent.Load())-1 < now-old {
			q.Notify()
		}
	} else if q.usedHead.Load()&usedNoNotify == 0 {
		q.Notify()
	}
}

// Notify signals the kick event, wanted or not. Any goroutine may call it.
func (q *Queue) Notify() {
	_, _ = unix.Write(q.kickFD, eventOne[:]) // fails only when it is signalled already
}

// eventOne is not a local variable, which the race detector would move to the heap.
var eventOne = [8]byte{1}

// Poll fills done with completed requests, and returns their number. An error
// means that the backend completed something that was not open.
func (q *Queue) Poll(done []*Request) (int, error) {
	ready := min(int(q.UsedIndex()-q.usedIndex), len(done))
	for n := range ready {
		e := q.used[int(q.usedIndex)&(len(q.used)-1)]
		if int(e.id) >= len(q.requests) || q.requests[e.id] == nil {
			return n, fmt.Errorf("queue %d: used entry %d completes head %d, which is not open", q.index, q.usedIndex, e.id)
		}
		q.usedIndex++
		r := q.requests[e.id]
		q.requests[e.id] = nil
		r.Status, r.UsedLength, r.open = StatusOK, e.length, false
		if !r.raw {
			r.Status = q.frames[e.id].status
		}
		last := r.head
		for range r.descs - 1 {
			last = q.next[last]
		}
		q.next[last], q.freeHead = q.freeHead, r.head
		q.free += int(r.descs)
		q.open--
		done[n] = r
	}
	return ready, nil
}

// arm asks for an interrupt, and tells whether a completion came before that.
func (q *Queue) arm() (ready bool) {
	if q.eventIdx {
		q.usedEvent.Store(uint32(q.usedIndex))
	} else {
		q.availFlags = 0
		q.storeAvail()
	}
	return q.UsedIndex() != q.usedIndex
}

// disarm suppresses interrupts. An event index does so by falling behind.
func (q *Queue) disarm() {
	if !q.eventIdx {
		q.availFlags = availNoInterrupt
		q.storeAvail()
	}
}

// WaitBroken tells whether the backend signals the ring's error event within limit.
func (q *Queue) WaitBroken(limit time.Duration) bool { return waitFor(q.errFD, unix.POLLIN, limit) }

func drainEvent(fd int) {
	var count [8]byte
	_, _ = unix.Read(fd, count[:]) // fails when it is empty already
}

// Index is the queue's number.
func (q *Queue) Index() int { return q.index }

// HasRoom tells whether a request with so many buffers fits the ring now.
func (q *Queue) HasRoom(buffers int) bool {
	return q.indirect && q.free > 0 || q.free >= max(buffers, 1)+2
}
