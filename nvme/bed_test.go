package nvme

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// bed runs scripted tests in the simulation's world, with one worker.
type bed struct {
	*world
	t         *testing.T
	subsystem *faketarget.Subsystem
	ns        *faketarget.Namespace
	links     []*link // its own, of all the world's
	options   Options
	logs      *observer.ObservedLogs
	commands  map[string]int // I/O commands executed, by link

	process *process
	host    *Host
	queue   block.Queue
	waiter  sleeper
	ended   map[*block.Request]instant
}

// newBed has a link for each transport that is named.
func newBed(t *testing.T, transports ...string) *bed {
	core, logs := observer.New(zap.InfoLevel)
	b := &bed{
		world: newWorld(1), t: t, subsystem: profile.New(testNQN), logs: logs,
		commands: map[string]int{}, ended: map[*block.Request]instant{},
		options: Options{Subsystem: testNQN, HostNQN: testHost, StateFile: "state", Logger: zap.New(core)},
	}
	b.ns = b.subsystem.AddNamespace(faketarget.Namespace{Size: 1 << 30, UUID: [16]byte{1}})
	for i, transport := range transports {
		l := newLink(b.world, b.subsystem, fmt.Sprint("port", i), transport)
		l.executed = func(*spec.SQE) { b.commands[l.name]++ }
		l.refusesWhole = func() bool { return false }
		b.links = append(b.links, l)
	}
	b.process = &process{world: b.world}
	t.Cleanup(func() { b.process.kill() })
	return b
}

// run makes f a goroutine of the process, and waits for it.
func (b *bed) run(f func()) {
	b.t.Helper()
	done := false
	b.process.Go(func() {
		f()
		done = true
	})
	if !b.runUntil(time.Hour, func() bool { return done }) {
		b.t.Fatalf("stuck: %v", b.failure)
	}
}

func (b *bed) tryOpen() (err error) {
	var dialers []Dialer
	for _, l := range b.links {
		dialers = append(dialers, simDialer{l, b.process})
	}
	b.run(func() {
		if b.host, err = open(context.Background(), b.process, dialers, b.options); err == nil {
			b.waiter, _ = b.process.NewSleeper()
			b.queue, _ = b.host.OpenQueue(b.waiter)
		}
	})
	return err
}

func (b *bed) open() *bed {
	b.t.Helper()
	if err := b.tryOpen(); err != nil {
		b.t.Fatal(err)
	}
	b.run(func() { _ = b.host.Start() })
	return b
}

// crash ends the process, and makes room for the next.
func (b *bed) crash() {
	b.process.kill()
	for _, c := range b.connsOf(b.process) {
		c.hangUp()
	}
	b.process = &process{world: b.world}
}

func request(op block.Op, offset, length uint64) *block.Request {
	req := &block.Request{Op: op, Offset: offset, Length: length}
	if op == block.OpRead || op == block.OpWrite {
		req.Segments = []block.Segment{{Data: bytes.Repeat([]byte{0xa5}, int(length))}}
	}
	return req
}

func write(offset uint64) *block.Request { return request(block.OpWrite, offset, 4096) }

func (b *bed) submit(reqs ...*block.Request) { b.run(func() { b.queue.Submit(reqs) }) }

// work runs the worker until req has ended, or for the given time. It tells which.
func (b *bed) work(limit time.Duration, req *block.Request) bool {
	b.t.Helper()
	b.run(func() {
		var done [8]*block.Request
		for end := b.now + limit; b.now < end && b.ended[req] == 0; {
			n := b.queue.Poll(done[:])
			for _, req := range done[:n] {
				if b.ended[req] != 0 {
					b.fail("the %v ended twice", req.Op)
				}
				b.ended[req] = b.now
			}
			if n == 0 {
				b.waiter.Sleep(min(b.queue.Arm(), end-b.now))
			}
		}
	})
	return b.ended[req] != 0
}

func (b *bed) wait(d time.Duration) { b.work(d, nil) }

// do returns the request's result, and how long it took.
func (b *bed) do(req *block.Request) (time.Duration, error) {
	b.t.Helper()
	start := b.now
	if b.submit(req); !b.work(10*time.Minute, req) {
		b.t.Fatalf("the %v never ended", req.Op)
	}
	return b.ended[req] - start, req.Err
}

// quickly wants the request to succeed without waiting for anything.
func (b *bed) quickly(req *block.Request) {
	b.t.Helper()
	if took, err := b.do(req); err != nil || took > time.Second {
		b.t.Fatalf("the %v took %v and returned %v", req.Op, took, err)
	}
}

// takes wants the request to end after about so long.
func (b *bed) takes(want time.Duration, req *block.Request) error {
	b.t.Helper()
	took, err := b.do(req)
	if (took - want).Abs() > 400*time.Millisecond {
		b.t.Fatalf("the %v took %v, want %v (%v)", req.Op, took, want, err)
	}
	return err
}

// orphan loses a write's connection while the target holds it, and lets its replay succeed.
func (b *bed) orphan(req *block.Request) {
	b.t.Helper()
	l := b.links[0]
	l.hanging = true
	b.submit(req)
	b.wait(10 * time.Millisecond)
	l.hanging = false
	if l.cut(); !b.work(time.Second, req) || req.Err != nil {
		b.t.Fatalf("the write was not replayed at once: %v", req.Err)
	}
}

func (b *bed) notify() {
	b.deliverEvents()
	b.wait(200 * time.Millisecond)
}

func (b *bed) wantLog(text string) {
	b.t.Helper()
	var all strings.Builder
	for _, entry := range b.logs.All() {
		fmt.Fprintln(&all, entry.Message, entry.ContextMap())
	}
	if !strings.Contains(all.String(), text) {
		b.t.Errorf("no log line has %q:\n%s", text, all.String())
	}
}

func wantError(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("want an error with %q, got: %v", word, err)
		}
	}
}
