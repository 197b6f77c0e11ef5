package rdmaclient

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakemlx5"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakeverbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

const (
	mib      = 1 << 20
	patience = time.Minute
)

// fixture is a client on a fake machine. Change its fields, then call start.
type fixture struct {
	testing.TB
	nic     *fakeverbs.NIC
	machine *fakeverbs.Machine
	mlx5    *fakemlx5.Host // with that profile
	env     environment
	limit   uint64 // of locked memory; 0 for none

	client   *Client
	logs     *observer.ObservedLogs
	accepted chan *farEnd
}

func newFixtureOn(t testing.TB, driver string) *fixture {
	f := &fixture{TB: t, nic: fakeverbs.NewNIC("fake0"), env: thisMachine(), accepted: make(chan *farEnd, 1)}
	f.machine = &fakeverbs.Machine{Accept: f.accept}
	f.become(driver)
	f.env.verbs, f.env.linger, f.env.sweep = f.machine, time.Hour, time.Hour
	f.env.resend = time.Hour // the fixture has room for one connection at a time
	f.env.limit = func() (uint64, bool) { return cmp.Or(f.limit, math.MaxUint64), f.limit == 0 }
	return f
}

func (f *fixture) accept(_ context.Context, peer fakeverbs.Peer) ([]byte, func(), error) {
	far, err := newFarEnd(peer)
	if err != nil {
		return nil, nil, err
	}
	select {
	case <-f.accepted: // that of a dial which failed later
	default:
	}
	f.accepted <- far
	return far.acceptance(), far.close, nil
}

// start makes the client. When the test ends, nothing may be left on the NIC.
func (f *fixture) start(opts Options) *fixture {
	core, logs := observer.New(zap.InfoLevel)
	opts.Logger, f.logs = zap.New(core), logs
	var err error
	f.client, err = newClient(opts, f.env)
	f.must(err)
	f.Cleanup(func() {
		f.must(f.client.Close())
		if n, misuses := f.nic.Objects(), f.nic.Misuses(); n != 0 || len(misuses) > 0 {
			f.Errorf("%d objects are left on the NIC; misuses: %q", n, misuses)
		}
		if c := f.client; c.pinned != 0 || c.committed != 0 || c.pooled != 0 || c.rings != 0 || c.space != nil {
			f.Errorf("after Close: %d pinned, %d committed, %d pooled, space %p", c.pinned, c.committed, c.pooled, c.space)
		}
	})
	return f
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) eventually(what string, done func() bool) {
	f.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			f.Fatalf("waited in vain for %s: %+v", what, f.client.Status())
		}
	}
}

// settle waits for the background threads.
func (f *fixture) settle() Status {
	f.eventually("the background to rest", func() bool {
		f.client.mu.Lock()
		defer f.client.mu.Unlock()
		return f.client.threads == 0 && f.client.closing == 0
	})
	return f.client.Status()
}

// logged counts the log lines that hold all the given texts.
func (f *fixture) logged(texts ...string) (n int) {
	for _, entry := range f.logs.All() {
		if containsAll(fmt.Sprint(entry.Message, entry.ContextMap()), texts...) {
			n++
		}
	}
	return n
}

func containsAll(text string, parts ...string) bool {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return false
		}
	}
	return true
}

func (f *fixture) wantError(err error, parts ...string) {
	f.Helper()
	if err == nil || !containsAll(err.Error(), parts...) || strings.Contains(err.Error(), "\n") {
		f.Fatalf("got error %q, want one line with %q", err, parts)
	}
}

func (f *fixture) memoryFile(size int64) int {
	fd, err := unix.MemfdCreate("guest", unix.MFD_CLOEXEC)
	f.must(err)
	f.Cleanup(func() { unix.Close(fd) })
	f.must(unix.Ftruncate(fd, size))
	return fd
}

func (f *fixture) region(fd int, offset, size uint64) *guestmem.Region {
	r, err := guestmem.NewRegion(fd, guestmem.Layout{Guest: guestmem.GuestAddr(offset), Offset: offset, Size: size})
	f.must(err)
	f.Cleanup(func() { r.Close() })
	return r
}

// addMemory adds a region whose first bytes are resident.
func (f *fixture) addMemory(size, resident int) *guestmem.Region {
	f.Helper()
	r := f.region(f.memoryFile(int64(size)), 0, uint64(size))
	if resident > 0 {
		f.must(unix.Madvise(r.Bytes()[:resident], unix.MADV_POPULATE_WRITE))
	}
	f.must(f.client.AddMemory(r))
	return r
}

func (f *fixture) punch(r *guestmem.Region, offset, length int64) {
	f.must(unix.Fallocate(r.FD(), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(r.Offset)+offset, length))
}

var systemPage = os.Getpagesize()

// punchPage discards the system's page around offset. Punching less would only zero it.
func (f *fixture) punchPage(r *guestmem.Region, offset int) {
	f.punch(r, int64(offset-offset%systemPage), int64(systemPage))
}

func (f *fixture) residentBytes(r *guestmem.Region) int {
	var st unix.Stat_t
	f.must(unix.Fstat(r.FD(), &st))
	return int(st.Blocks * 512)
}

func segment(r *guestmem.Region, offset, length int) block.Segment {
	return block.Segment{Data: r.Bytes()[offset:][:length], Region: r, Offset: uint64(offset)}
}

var ioQueue = nvme.QueueSpec{ID: 1, ControllerID: 7, Size: 32, CapsuleBytes: 4096, Descriptors: 1}

// link is a queue with the test at both ends.
type link struct {
	*fixture
	nvme.Conn
	far     *farEnd
	sleeper *poller.Poller
}

func (f *fixture) tryDial(spec nvme.QueueSpec) (nvme.Conn, error) {
	return f.client.Dialer("192.0.2.1", 4420).Dial(f.Context(), spec)
}

func (f *fixture) dial() *link { return f.dialQueue(ioQueue) }

func (f *fixture) dialQueue(spec nvme.QueueSpec) *link {
	f.Helper()
	conn, err := f.tryDial(spec)
	f.must(err)
	l := &link{fixture: f, Conn: conn, far: <-f.accepted}
	l.sleeper, err = poller.New()
	f.must(err)
	f.must(conn.Attach(l.sleeper))
	f.Cleanup(func() {
		l.hangUp()
		l.sleeper.Close()
	})
	return l
}

func (l *link) hangUp() {
	l.Detach()
	l.must(l.Close())
}

// sleep fails the test unless the queue wakes its waiter.
func (l *link) sleep() {
	l.Helper()
	for start := time.Now(); len(l.sleeper.Wait(patience)) == 0; {
		if time.Since(start) >= patience {
			l.Fatal("the queue never woke its worker")
		}
	}
}

// coldCopyTakes replaces the measured time for a MiB, which decides whether requests wait for pins.
func (l *link) coldCopyTakes(d time.Duration) { l.Conn.(*conn).domain.profile.costs.coldCopy = d }

// resolve waits as a worker does.
func (l *link) resolve(segs ...block.Segment) []nvme.Piece {
	for {
		if pieces, ok := l.Resolve(nil, segs, false); ok {
			return pieces
		}
		l.sleep()
	}
}

// reasonFor tells how one page would move.
func (l *link) reasonFor(r *guestmem.Region, offset int) nvme.CopyReason {
	pieces := l.resolve(segment(r, offset, page))
	defer l.Release(pieces)
	return pieces[0].Copy
}

func command(id uint16, transfer nvme.Transfer, toTarget bool, pieces []nvme.Piece) *nvme.Command {
	c := &nvme.Command{Transfer: transfer, ToTarget: toTarget, Pieces: pieces}
	(*nvmespec.SQE)(&c.Entry).SetID(id)
	for _, p := range pieces {
		c.Length += len(p.Data)
	}
	return c
}

// send submits a command, and returns it as the target gets it.
func (l *link) send(c *nvme.Command) call {
	l.Helper()
	if !l.Submit(c) {
		l.Fatal("no room for a command")
	}
	l.Flush()
	got, err := l.far.next()
	l.must(err)
	return got
}

func (l *link) answer(c call) { l.must(l.far.respond(c, nvmespec.NewCQE(c.entry.ID(), 0, 0))) }

// wait returns the next completion, or the queue's failure.
func (l *link) wait() (nvme.Completion, error) {
	var done [1]nvme.Completion
	for {
		if n, err := l.Poll(done[:]); n > 0 {
			return done[0], nil
		} else if err != nil {
			return done[0], err
		}
		if l.Arm() {
			l.sleep()
		}
	}
}

func (l *link) finish() nvme.Completion {
	l.Helper()
	done, err := l.wait()
	l.must(err)
	return done
}

// read has the target fill a segment that lies in one chunk, and returns how.
func (l *link) read(seg block.Segment, fill byte) (call, nvme.CopyReason) {
	l.Helper()
	pieces := l.resolve(seg)
	defer l.Release(pieces)
	transfer := nvme.Direct
	if pieces[0].Copy != nvme.NoCopy {
		transfer = nvme.Copy
	}
	want := bytes.Repeat([]byte{fill}, len(seg.Data))
	c := l.send(command(0, transfer, false, pieces))
	l.must(l.far.transfer(verbs.OpWrite, c.ranges, want))
	l.answer(c)
	l.must(l.finish().Err)
	if !bytes.Equal(seg.Data, want) {
		l.Fatalf("the guest has %x..., want %x", seg.Data[:4], fill)
	}
	return c, pieces[0].Copy
}
