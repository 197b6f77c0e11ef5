package rdmaclient

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// testbed is one loopback test's connection. The near end plays the host, with a
// memory file for a guest's; the far end plays the target.
type testbed struct {
	ctx       context.Context
	near, far verbs.QueuePair
	windows   bool
	window    verbs.Window

	subject       buffer // the memory under test
	fd, fileBytes int
	own           buffer // the far end's data, then room for a message
	random        *rand.ChaCha8
}

type span struct{ offset, length int }

// wrongResult is a loopback test in which every operation reported success.
type wrongResult string

func (w wrongResult) Error() string { return string(w) }

const (
	loopbackBytes = 8 * page
	loopbackBatch = 16
	// loopbackTimeout is for a device that hangs. Retransmission gives up sooner.
	loopbackTimeout = 10 * time.Second
)

var errNoWindow = errors.New("no memory window")

// loopbackTest runs body on a new testbed, since a refused key ends a connection.
func (t *tester) loopbackTest(mode Mode, body func(*testbed) error) error {
	return t.withTestbed(mode, false, func(r *testbed) (err error) {
		if r.windows = t.windows; r.windows {
			if r.window, err = r.near.NewWindow(); err != nil {
				return fmt.Errorf("%w: %w", errNoWindow, err)
			}
		}
		return body(r)
	})
}

func (t *tester) withTestbed(mode Mode, listKeys bool, body func(*testbed) error) (err error) {
	ctx, cancel := context.WithTimeout(t.ctx, loopbackTimeout)
	defer cancel()
	r := &testbed{ctx: ctx, random: rand.NewChaCha8([32]byte{})}
	if r.own, err = newBuffer(t.dev, loopbackBytes+page, verbs.LocalWrite|verbs.RemoteWrite); err != nil {
		return err
	}
	defer r.own.close(t.dev)

	flags, access := 0, t.access()
	if r.fileBytes = max(loopbackBytes, os.Getpagesize()); t.huge {
		flags, access, r.fileBytes = unix.MFD_HUGETLB|unix.MFD_HUGE_2MB, access|verbs.HugePages, hugePage
	}
	var mem []byte
	if r.fd, mem, err = sharedMemory(r.fileBytes, flags); err != nil {
		return err
	}
	defer unix.Close(r.fd)
	defer unix.Munmap(mem) //nolint:errcheck // it is our own mapping
	r.subject.mem = mem[len(mem)-loopbackBytes:]
	registered := mem
	if !mode.pins() {
		access |= verbs.OnDemand
	}
	if mode == ImplicitODP {
		registered = nil
	}
	if r.subject.Region, err = t.dev.Register(registered, access); err != nil {
		return err
	}
	defer t.dev.Deregister(r.subject.Region) //nolint:errcheck // the loopback test's result matters more

	size := verbs.QueueSize{Sends: 4 * loopbackBatch, Receives: loopbackBatch, SGEs: min(2, t.dev.Info().MaxSGEs), Inline: commandBytes, ListKeys: listKeys}
	if r.near, r.far, err = t.dev.Loopback(ctx, t.path, size); err != nil {
		return err
	}
	defer func() { _, _, _ = r.far.Close(), r.near.Close(), r.near.FreeKeys() }()
	return body(r)
}

// sharedMemory is like a guest's.
func sharedMemory(size, flags int) (fd int, mem []byte, err error) {
	if fd, err = unix.MemfdCreate("self-test", unix.MFD_CLOEXEC|flags); err != nil {
		return 0, nil, err
	}
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		mem, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		_ = unix.Close(fd)
		return 0, nil, fmt.Errorf("allocate memory for it: %w", err)
	}
	return fd, mem, nil
}

// wait returns the next completion of qp.
func (r *testbed) wait(qp verbs.QueuePair) (verbs.Completion, error) {
	var done [1]verbs.Completion
	for start := time.Now(); ; {
		switch n, err := qp.Poll(done[:]); {
		case err != nil:
			return done[0], err
		case n == 1 && done[0].Status != 0:
			return done[0], done[0].Err()
		case n == 1:
			return done[0], nil
		case r.ctx.Err() != nil:
			return done[0], errors.New("a work request never completed")
		case time.Since(start) > 200*time.Microsecond:
			pause := unix.Timespec{Nsec: 20_000} // Go's own sleep is a millisecond at least
			_ = unix.Nanosleep(&pause, nil)
		}
	}
}

// run posts work and waits for the last of it.
func (r *testbed) run(qp verbs.QueuePair, work ...verbs.SendWR) error {
	work[len(work)-1].Flags |= verbs.Signaled
	if err := qp.Post(nil, work); err != nil {
		return err
	}
	_, err := r.wait(qp)
	return err
}

func (r *testbed) message(op verbs.Op, key uint32) verbs.SendWR {
	w := verbs.SendWR{Op: op, Key: key, Count: 1}
	w.SGEs[0] = r.own.sge(r.own.mem[loopbackBytes:][:responseBytes])
	return w
}

// answer has the far end do work and then send a message, as a target does. Data
// is in place when that has arrived.
func (r *testbed) answer(op verbs.Op, work ...verbs.SendWR) (verbs.Completion, error) {
	err := r.near.Post([]verbs.Receive{{SGE: r.own.sge(r.own.mem[loopbackBytes+page/2:])}}, nil)
	if err == nil && len(work) > 0 && work[len(work)-1].Op == verbs.OpRead {
		// A target waits for its reads. On siw, a later send completes before their data is in.
		work, err = nil, r.run(r.far, work...)
	}
	if err == nil {
		err = r.run(r.far, append(work, r.message(op, r.window.Key))...)
	}
	if err != nil {
		return verbs.Completion{}, err
	}
	return r.wait(r.near)
}

// transfer is the far end's read or write of a span, at the same offset of its
// own buffer.
func (r *testbed) transfer(op verbs.Op, s span) verbs.SendWR {
	w := verbs.SendWR{Op: op, Addr: verbs.Address(r.subject.mem[s.offset:]), Key: r.subject.RemoteKey, Count: 1}
	if r.windows {
		w.Key = r.window.Key
	}
	w.SGEs[0] = r.own.sge(r.own.mem[s.offset:][:s.length])
	return w
}

func (r *testbed) bindWork(s span, access verbs.Access) verbs.SendWR {
	r.window.Rotate()
	return verbs.SendWR{
		Op: verbs.OpBind, Window: r.window.Handle, Key: r.window.Key, Region: r.subject.Handle,
		Addr: verbs.Address(r.subject.mem[s.offset:]), Length: uint32(s.length), Access: access,
	}
}

func (r *testbed) bind(s span, access verbs.Access) error {
	if !r.windows {
		return nil
	}
	return r.run(r.near, r.bindWork(s, access))
}

func (r *testbed) revoke() error {
	if !r.windows {
		return nil
	}
	return r.run(r.near, verbs.SendWR{Op: verbs.OpInvalidate, Key: r.window.Key})
}

// scramble fills both ends' memory with new bytes, and returns them.
func (r *testbed) scramble() (near, far []byte) {
	near, far = r.subject.mem, r.own.mem[:loopbackBytes]
	_, _ = r.random.Read(near)
	_, _ = r.random.Read(far)
	return near, far
}

func (r *testbed) discard() error {
	if err := unix.Fallocate(r.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(r.fileBytes)); err != nil {
		return err
	}
	// Another process may have taken the last huge page, and touching it would be fatal.
	return unix.Fallocate(r.fd, 0, 0, int64(r.fileBytes))
}

// exchange moves each span in both directions, and checks every byte of the
// destination, so that data which lands in the wrong place shows too.
func (r *testbed) exchange(spans ...span) error {
	for _, s := range spans {
		for _, op := range []verbs.Op{verbs.OpWrite, verbs.OpRead} {
			to, from := r.scramble()
			access, verb := verbs.RemoteWrite, "written"
			if op == verbs.OpRead {
				to, from, access, verb = from, to, verbs.RemoteRead, "read"
			}
			want := bytes.Clone(to)
			copy(want[s.offset:][:s.length], from[s.offset:])
			err := r.bind(s, access)
			if err == nil {
				_, err = r.answer(verbs.OpSend, r.transfer(op, s))
			}
			if err == nil {
				err = r.revoke()
			}
			if err != nil {
				return err
			}
			if !bytes.Equal(to, want) {
				return wrongResult(fmt.Sprintf("%d bytes %s at offset %d of a page came out wrong", s.length, verb, s.offset%page))
			}
		}
	}
	return nil
}

// gather sends the spans in one message, as a write in the capsule does.
func (r *testbed) gather(spans []span) error {
	near, far := r.scramble()
	send := verbs.SendWR{Op: verbs.OpSend, Count: uint8(len(spans))}
	var want []byte
	for i, s := range spans {
		send.SGEs[i] = r.subject.sge(near[s.offset:][:s.length])
		want = append(want, near[s.offset:][:s.length]...)
	}
	err := r.far.Post([]verbs.Receive{{SGE: r.own.sge(far)}}, nil)
	if err == nil {
		err = r.run(r.near, send)
	}
	if err == nil {
		_, err = r.wait(r.far)
	}
	if err == nil && !bytes.HasPrefix(far, want) {
		return wrongResult("a message gathered from parts of pages came out wrong")
	}
	return err
}

// refuses has the far end write where it has no right to. The connection is
// lost afterwards.
func (r *testbed) refuses(s span, otherwise wrongResult) error {
	return r.refusesWrite(r.transfer(verbs.OpWrite, s), otherwise)
}

func (r *testbed) refusesWrite(write verbs.SendWR, otherwise wrongResult) error {
	near, _ := r.scramble()
	before := bytes.Clone(near)
	switch _, err := r.answer(verbs.OpSend, write); {
	case err == nil || !bytes.Equal(near, before):
		return otherwise
	case errors.Is(err, verbs.StatusRetries) || r.ctx.Err() != nil:
		return err // the write may never have arrived
	}
	return nil
}

// revokeRemotely binds the window, has the far end revoke it, and returns the
// completion flag by which this device reports that.
func (r *testbed) revokeRemotely(s span) (flag uint32, err error) {
	var plain, revoking verbs.Completion
	if err = r.bind(s, verbs.RemoteWrite); err == nil {
		plain, err = r.answer(verbs.OpSend)
	}
	if err == nil {
		revoking, err = r.answer(verbs.OpSendInvalidate)
	}
	if err != nil || revoking.Invalidated != r.window.Key {
		return 0, err
	}
	return revoking.Flags &^ plain.Flags & (verbs.FlagInvalidated | verbs.FlagInvalidatedKernel), nil
}
