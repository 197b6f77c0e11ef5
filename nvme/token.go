package nvme

import (
	"cmp"
	"math/rand/v2"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// token is what a VM carries of its claim, in its inflight area. The record alone cannot
// tell which of the VMs that have used a socket has come back. This is a stored format:
//
//	bits 63-34  a random number for the VM, never 0
//	     33-32  its claim: 1 owned, 2 lost, 3 it has used the volume nowhere, 0 any other
//	     31-0   the process that served it
type token uint64

const (
	tokenOwned token = 1 << 32
	tokenLost  token = 2 << 32
	tokenFresh token = 3 << 32
)

// vmID is 0 for a VM that keeps no token.
type vmID uint32

const lastVMID = 1<<30 - 1

func newVMID() vmID { return rand.N[vmID](lastVMID) + 1 }

// heir is the ID for a VM that has no token, and is taken for the one in the record. It
// is not random, so that a process which dies before it stores the record leaves no
// stranger. It differs once any other process has stored the record.
func (c claim) heir() vmID {
	step := vmID(1)
	if n := len(c.Processes); n > 0 {
		step += vmID(c.Processes[n-1]) % (lastVMID - 1)
	}
	return (c.VM-1+step)%lastVMID + 1
}

func (t token) vm() vmID           { return vmID(t >> 34) }
func (t token) state() token       { return t & (3 << 32) }
func (t token) process() processID { return processID(t) }

// giveToken tells the VM what its claim is now. It needs h.mu.
func (h *Host) giveToken() {
	o := &h.own
	if o.client.SetToken == nil || o.claim.State == "" {
		return
	}
	t := token(o.claim.VM)<<34 | token(processID(h.run))
	switch c := o.claim; {
	case c.State == claimOwned:
		t |= tokenOwned
	case c.State == claimLost:
		t |= tokenLost
	case c.State == claimWaiting && !c.Migrated:
		t |= tokenFresh
	}
	o.client.SetToken(uint64(t))
}

// passTo returns the claim of a VM that attaches, given the last one in the record.
func (c claim) passTo(client block.Client) claim {
	t, run := token(client.Token), processID(client.Run)
	// A VM with a run and no token comes from a build that gives none.
	unmarked, unused := t == 0 && run == 0, newVMID()
	if client.Resumed && unmarked && c.VM != 0 {
		unused = c.heir()
	}
	same := unmarked || t.vm() == c.VM || c.VM != 0 && t.vm() == c.heir() && !c.includes(t.process())
	used := t.state() == tokenOwned || t == 0
	switch {
	case !client.Resumed:
		t, c = 0, c.restart(claimWaiting)
		c.Migrated = client.Migrated
	case same && c.State != "":
	case t.state() == tokenLost:
		c = c.restart(claimLost)
		c.Taker = "another writer"
	case !same && c.VM != 0 && used:
		c = c.restart(claimLost)
		c.Taker = "another VM on the same socket"
	case t.state() == tokenOwned && t.process() == run:
		c = c.restart(claimOwned)
	case t.state() == tokenFresh && t.process() == run:
		c = c.restart(claimWaiting)
	default:
		c = c.restart(claimResumed)
	}
	if c.VM = 0; client.SetToken != nil {
		c.VM = cmp.Or(t.vm(), unused)
	}
	for _, p := range []processID{t.process(), run} {
		if p != 0 {
			c.addProcess(p)
		}
	}
	return c
}
