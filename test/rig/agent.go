package rig

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/wire"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
)

// Agent gives orders to test/guestagent inside a guest, one at a time.
type Agent struct {
	t       testing.TB
	conn    net.Conn
	replies chan wire.Reply
	bootID  string
}

// requestID is shared by all agents, since after a migration a reply to the
// source's request may arrive at the destination.
var requestID atomic.Uint64

// A saved guest may still owe replies to the process that saved it.
func init() { requestID.Store(uint64(time.Now().UnixMicro())) }

var errGuestGone = errors.New("the guest's serial port closed")

// DialAgent connects to the socket behind a guest's second serial port, once
// it exists.
func DialAgent(t testing.TB, socket string) *Agent {
	t.Helper()
	a := &Agent{t: t, conn: dial(t, socket), replies: make(chan wire.Reply, 1024)}
	go func() {
		defer close(a.replies)
		for lines := bufio.NewReader(a.conn); ; {
			line, err := lines.ReadBytes('\n')
			if err != nil {
				return
			}
			var reply wire.Reply
			if json.Unmarshal(line, &reply) == nil {
				a.replies <- reply
			}
		}
	}()
	return a
}

func dial(t testing.TB, socket string) (conn net.Conn) {
	t.Helper()
	Eventually(t, socket, func() bool {
		var err error
		conn, err = net.Dial("unix", socket)
		return err == nil
	})
	t.Cleanup(func() { conn.Close() })
	return conn
}

func (a *Agent) send(r wire.Request) (id uint64) {
	r.ID = requestID.Add(1)
	line, _ := json.Marshal(r)
	fmt.Fprintf(a.conn, "\n%s\n", line) // The reader notices a closed socket.
	return r.ID
}

// WaitReady waits until the agent answers.
func (a *Agent) WaitReady() {
	a.t.Helper()
	a.waitBoot("")
}

// waitBoot waits for an answer from a boot other than old. A booting guest may
// lose what it is sent, hence the repeats.
func (a *Agent) waitBoot(old string) {
	a.t.Helper()
	first := a.send(wire.Request{Op: wire.Ping})
	for limit := time.After(2 * Patience); ; {
		select {
		case reply, open := <-a.replies:
			switch {
			case !open:
				a.t.Fatal(errGuestGone)
			case reply.ReplyTo >= first && reply.Output != old:
				a.bootID = reply.Output
				return
			case reply.ReplyTo != 0:
				continue
			}
		case <-time.After(5 * time.Second):
		case <-limit:
			a.t.Fatalf("the guest has not booted after %v", 2*Patience)
		}
		a.send(wire.Request{Op: wire.Ping})
	}
}

func (a *Agent) try(r wire.Request) (wire.Reply, error) {
	id := a.send(r)
	for limit := time.After(Patience); ; {
		select {
		case reply, open := <-a.replies:
			switch {
			case !open:
				return reply, errGuestGone
			case reply.ReplyTo == 0 && a.bootID != "":
				return reply, errors.New("the guest rebooted")
			case reply.ReplyTo != id:
			case reply.Error != "":
				return reply, errors.New(reply.Error)
			default:
				return reply, nil
			}
		case <-limit:
			return wire.Reply{}, fmt.Errorf("no answer in %v", Patience)
		}
	}
}

func (a *Agent) call(r wire.Request) wire.Reply {
	a.t.Helper()
	reply, err := a.try(r)
	if err != nil {
		a.t.Fatalf("guest: %s %s: %v\n%s", r.Op, r.Script, err, reply.Output)
	}
	return reply
}

// Shell runs a script with busybox's "sh -e" and returns its standard output.
func (a *Agent) Shell(script string) string {
	a.t.Helper()
	return a.call(wire.Request{Op: wire.Shell, Script: script}).Output
}

// TryShell is Shell for a script that may fail. The error holds its standard error.
func (a *Agent) TryShell(script string) (string, error) {
	reply, err := a.try(wire.Request{Op: wire.Shell, Script: script})
	return reply.Output, err
}

// WaitDisk waits until the guest has a disk, such as "vdb".
func (a *Agent) WaitDisk(disk string) {
	a.t.Helper()
	a.call(wire.Request{Op: wire.WaitDisk, Options: workload.Options{Disk: disk}})
}

// WritePattern writes workload.Pattern with direct I/O from scattered pages.
func (a *Agent) WritePattern(disk string, offset, length int64, seed uint64) {
	a.t.Helper()
	a.call(wire.Request{Op: wire.WritePattern, Options: workload.Options{Disk: disk, Offset: offset, Size: length, Seed: seed}})
}

// VerifyPattern reads with direct I/O into scattered pages and expects
// workload.Pattern.
func (a *Agent) VerifyPattern(disk string, offset, length int64, seed uint64) {
	a.t.Helper()
	a.call(wire.Request{Op: wire.VerifyPattern, Options: workload.Options{Disk: disk, Offset: offset, Size: length, Seed: seed}})
}

// FileSystem makes ext4 on a disk of 32 MiB or more, writes files, mounts it
// again and verifies them.
func (a *Agent) FileSystem(disk string) {
	a.t.Helper()
	a.call(wire.Request{Op: wire.FileSystem, Options: workload.Options{Disk: disk}})
}

// StartLoad fills a range and starts the verifying load on it.
func (a *Agent) StartLoad(o workload.Options) {
	a.t.Helper()
	a.call(wire.Request{Op: wire.StartLoad, Options: o})
}

// StartReader reads a range over and over into memory that the guest's CPU never
// writes, so that only the dirty log can tell a migration that it changed.
func (a *Agent) StartReader(disk string, offset, length int64) {
	a.t.Helper()
	a.call(wire.Request{Op: wire.StartReader, Options: workload.Options{Disk: disk, Offset: offset, Size: length}})
}

// WaitProgress waits until each load has done that many more requests.
func (a *Agent) WaitProgress(requests uint64) {
	a.t.Helper()
	a.call(wire.Request{Op: wire.Progress, Count: requests})
}

// StopLoad ends the load and reads its whole range again. Any I/O error or
// wrong byte since the start fails the test.
func (a *Agent) StopLoad() workload.Report {
	a.t.Helper()
	return a.call(wire.Request{Op: wire.StopLoad}).Report
}

// StopLoadOn is StopLoad for a guest that has a load on each of several disks.
func (a *Agent) StopLoadOn(disk string) workload.Report {
	a.t.Helper()
	return a.call(wire.Request{Op: wire.StopLoad, Options: workload.Options{Disk: disk}}).Report
}
