// Package uring is as much of io_uring as a file's reads and writes need.
package uring

import (
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The constants and the structures are those of linux/io_uring.h.
const (
	setupCoopTaskrun   = 1 << 8
	setupTaskrunFlag   = 1 << 9
	featNativeWorkers  = 1 << 9
	enterGetEvents     = 1
	sqTaskrun          = 1 << 2
	offsetEntries      = 0x10000000
	registerMaxWorkers = 19

	opReadv, opCancel, opRead = 1, 14, 22

	flagAsync = 1 << 4
)

type parameters struct {
	sqEntries, cqEntries, flags, _, _, features uint32
	_                                           [4]uint32
	sq                                          struct{ head, tail, _, _, flags, _, array, _, _, _ uint32 }
	cq                                          struct{ head, tail, _, _, _, entries, _, _, _, _ uint32 }
}

type entry struct {
	op, flags    uint8
	_            uint16
	fd           int32
	offset, addr uint64
	length, _    uint32
	id           uint64
	_            [3]uint64
}

// Completion ends the request with that ID. Result is a number of bytes, or a negative errno.
type Completion struct {
	ID     uint64
	Result int32
	_      uint32
}

var (
	_ [120]byte = [unsafe.Sizeof(parameters{})]byte{}
	_ [64]byte  = [unsafe.Sizeof(entry{})]byte{}
)

// Ring belongs to one goroutine, which keeps no more requests open than its size. As many
// cancellations may be open beside them.
type Ring struct {
	fd       int
	mappings [2][]byte

	entries                 []entry
	sqHead, sqTail, sqFlags *atomic.Uint32
	queued                  uint32
	completions             []Completion
	cqHead, cqTail          *atomic.Uint32
}

// New fails where io_uring is forbidden, and before Linux 5.12. size is a power of two.
// What cannot be done without blocking, the kernel does on a thread for each request.
func New(size uint32) (r *Ring, err error) {
	// A completion then waits for a system call, and does not interrupt a thread that polls.
	p := parameters{flags: setupCoopTaskrun | setupTaskrunFlag}
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(2*size), uintptr(unsafe.Pointer(&p)), 0)
	if errno == unix.EINVAL { // before Linux 5.19
		p = parameters{}
		fd, _, errno = unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(2*size), uintptr(unsafe.Pointer(&p)), 0)
	}
	if errno != 0 {
		return nil, fmt.Errorf("set up io_uring: %w", errno)
	}
	r = &Ring{fd: int(fd)}
	if p.features&featNativeWorkers == 0 {
		err = errors.New("this kernel's io_uring is older than Linux 5.12")
	} else if _, _, errno = unix.Syscall6(unix.SYS_IO_URING_ENTER, fd, 0, 0, 0, 0, 0); errno != 0 {
		err = fmt.Errorf("enter io_uring: %w", errno)
	} else {
		err = r.mapQueues(&p)
	}
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	// All rings of a thread share the kernel's limit on those, so one that hangs could starve the others.
	const threads = math.MaxInt32
	_, _, _ = unix.Syscall6(unix.SYS_IO_URING_REGISTER, fd, registerMaxWorkers, uintptr(unsafe.Pointer(&[2]uint32{threads, threads})), 2, 0, 0)
	return r, nil
}

func (r *Ring) mapQueues(p *parameters) (err error) {
	for i, m := range [...]struct{ offset, length uint32 }{
		{0, max(p.sq.array+4*p.sqEntries, p.cq.entries+16*p.cqEntries)}, {offsetEntries, 64 * p.sqEntries},
	} {
		if r.mappings[i], err = unix.Mmap(r.fd, int64(m.offset), int(m.length), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
			return fmt.Errorf("map io_uring's queues: %w", err)
		}
	}
	// The kernel has laid these out, within the mappings and aligned.
	at := func(offset uint32) unsafe.Pointer { return unsafe.Pointer(&r.mappings[0][offset]) }
	word := func(offset uint32) *atomic.Uint32 { return (*atomic.Uint32)(at(offset)) }
	r.sqHead, r.sqTail, r.sqFlags, r.cqHead, r.cqTail = word(p.sq.head), word(p.sq.tail), word(p.sq.flags), word(p.cq.head), word(p.cq.tail)
	r.completions = unsafe.Slice((*Completion)(at(p.cq.entries)), p.cqEntries)
	r.entries = unsafe.Slice((*entry)(unsafe.Pointer(&r.mappings[1][0])), p.sqEntries)
	for i := range p.sqEntries {
		word(p.sq.array + 4*i).Store(i)
	}
	return nil
}

// FD becomes readable when there is a completion.
func (r *Ring) FD() int { return r.fd }

func (r *Ring) next() *entry {
	r.queued++
	return &r.entries[int(r.queued-1)&(len(r.entries)-1)]
}

// Transfer is a read or a write. Its vectors, and the memory that they name, must stay until it ends.
type Transfer struct {
	FD      int
	Write   bool
	Offset  uint64
	Vectors []unix.Iovec
	// Elsewhere leaves all the work to one of the kernel's threads.
	Elsewhere bool
}

// Queue adds a transfer for the next Submit.
func (r *Ring) Queue(id uint64, t Transfer) {
	e := r.next()
	e.op, e.flags, e.fd, e.offset, e.id = opReadv, 0, int32(t.FD), t.Offset, id
	if e.addr, e.length = uint64(uintptr(unsafe.Pointer(&t.Vectors[0]))), uint32(len(t.Vectors)); e.length == 1 {
		e.op, e.addr, e.length = opRead, uint64(uintptr(unsafe.Pointer(t.Vectors[0].Base))), uint32(t.Vectors[0].Len)
	}
	if t.Write {
		e.op++ // each write follows its read
	}
	if t.Elsewhere {
		e.flags = flagAsync
	}
}

// QueueCancel ends the victim if it has not begun.
func (r *Ring) QueueCancel(id, victim uint64) { *r.next() = entry{op: opCancel, addr: victim, id: id} }

// Unsent tells whether the kernel has yet to take something that was queued. After a Submit
// that means that it is short of memory.
func (r *Ring) Unsent() bool { return r.queued != r.sqHead.Load() }

// Submit hands over what was queued, and has the kernel post the completions that are due.
// It does not block, and makes no system call if there is nothing to do.
func (r *Ring) Submit() {
	if n := r.queued - r.sqHead.Load(); n > 0 || r.sqFlags.Load()&sqTaskrun != 0 {
		r.sqTail.Store(r.queued)
		_, _, _ = unix.RawSyscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(n), 0, enterGetEvents, 0, 0)
	}
}

// Ready tells whether Reap has something.
func (r *Ring) Ready() bool { return r.cqHead.Load() != r.cqTail.Load() }

// Reap fills done with completions, and returns that part of it.
func (r *Ring) Reap(done []Completion) []Completion {
	head := r.cqHead.Load()
	done = done[:min(int(r.cqTail.Load()-head), len(done))]
	for i := range done {
		done[i] = r.completions[(int(head)+i)&(len(r.completions)-1)]
	}
	if len(done) > 0 {
		r.cqHead.Store(head + uint32(len(done)))
	}
	return done
}

// Close is for a ring with no open request.
func (r *Ring) Close() error {
	for _, mapping := range r.mappings {
		_ = unix.Munmap(mapping)
	}
	return unix.Close(r.fd)
}
