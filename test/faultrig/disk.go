// Package faultrig joins a sidecar and a front end, for tests that break the
// storage beneath them. Like package rig, it fails the test on any error.
package faultrig

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// Block is the size of the single requests that a Disk makes.
const Block = 4096

// Disk is a sidecar with a VM on it. The VM has two queues, and reconnects.
type Disk struct {
	*rig.Sidecar
	VM *frontend.VM

	t testing.TB
}

// Start starts a sidecar and attaches a VM.
func Start(t testing.TB, args ...string) *Disk {
	t.Helper()
	return Attach(t, rig.StartSidecar(t, args...))
}

// Attach attaches a VM to a sidecar that listens.
func Attach(t testing.TB, sidecar *rig.Sidecar) *Disk {
	t.Helper()
	d := &Disk{Sidecar: sidecar, t: t}
	var err error
	d.VM, err = frontend.Dial(sidecar.Socket, frontend.Options{
		Queues: 2, Reconnect: true, Timeout: rig.Patience, Memory: frontend.MemoryOptions{Size: 16 << 20},
	})
	d.Must(err)
	t.Cleanup(func() { d.VM.Close() })
	return d
}

// Must fails the test on an error.
func (d *Disk) Must(err error) {
	d.t.Helper()
	if err != nil {
		d.t.Fatal(err)
	}
}

// Now reads the status.
func (d *Disk) Now() control.Status {
	d.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), rig.Patience)
	defer cancel()
	status, err := control.NewClient(d.Socket).Status(ctx)
	d.Must(err)
	return status
}

// Until waits for a status, and returns it.
func (d *Disk) Until(what string, reached func(control.Status) bool) control.Status {
	d.t.Helper()
	for deadline := time.Now().Add(rig.Patience); ; time.Sleep(60 * time.Millisecond) {
		status := d.Now()
		if reached(status) {
			return status
		}
		if time.Now().After(deadline) {
			d.t.Fatalf("waited in vain for %s: %s, paths %+v, fences %+v", what, status.State, status.Paths, status.Fences)
		}
	}
}

// UntilLive waits until just that many paths are connected.
func (d *Disk) UntilLive(paths int) control.Status {
	d.t.Helper()
	return d.Until("the right number of live paths", func(s control.Status) bool { return s.LivePaths() == paths })
}

// Pending is a request that the VM has made.
type Pending struct {
	frontend.Request
	queue *frontend.Queue
}

// Begin makes a request for one Block. A write carries the byte fill.
func (d *Disk) Begin(queue int, kind frontend.RequestType, block uint64, fill byte) *Pending {
	d.t.Helper()
	p := &Pending{frontend.Request{Type: kind, Offset: block * Block, Status: frontend.StatusUnset}, d.VM.Queue(queue)}
	switch kind {
	case frontend.TypeRead, frontend.TypeWrite:
		buffer, err := d.VM.Memory().Alloc(Block, Block)
		d.Must(err)
		copy(buffer.Data, Filled(fill))
		p.Buffers = []frontend.Buffer{buffer}
	case frontend.TypeDiscard, frontend.TypeWriteZeroes:
		p.Length = Block
	default:
	}
	d.Must(p.queue.Submit(&p.Request))
	p.queue.Kick()
	return p
}

// Filled is a Block of one byte.
func Filled(fill byte) []byte { return bytes.Repeat([]byte{fill}, Block) }

// Wait returns the request's result.
func (p *Pending) Wait() error { return p.queue.Await(&p.Request) }

// Done tells whether the request has completed.
func (p *Pending) Done() bool {
	_, err := p.queue.Poll(make([]*frontend.Request, 128))
	return err != nil || p.Status != frontend.StatusUnset
}

// Write fills a Block.
func (d *Disk) Write(block uint64, fill byte) {
	d.t.Helper()
	d.Must(d.Begin(0, frontend.TypeWrite, block, fill).Wait())
}

// Expect reads a Block, which must be filled with one byte.
func (d *Disk) Expect(block uint64, fill byte) {
	d.t.Helper()
	read := d.Begin(0, frontend.TypeRead, block, ^fill)
	d.Must(read.Wait())
	if got := read.Buffers[0].Data; !bytes.Equal(got, Filled(fill)) {
		d.t.Fatalf("block %d starts with %q, want %q throughout", block, got[:8], fill)
	}
}

// ExpectFailure waits for a request to end with an I/O error.
func (d *Disk) ExpectFailure(p *Pending) {
	d.t.Helper()
	if err := p.Wait(); !errors.Is(err, frontend.StatusIOError) {
		d.t.Fatalf("%v ended with %v, want an I/O error", &p.Request, err)
	}
}
