package nvme

import (
	"math/rand/v2"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// token is what a VM carries of its claim, in its inflight area. The record alone cannot
// tell which of the VMs that have used a socket has come back. This is a stored format:
//
//	bits 63-34  the VM's ID, never 0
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

// nextVM is the ID that a process gives to a VM other than the record's. It is computed
// from the record, so that the next process recognizes the VM even if the giver died
// before it stored the ID. Once another VM has been stored, the result differs.
func (c claim) nextVM(giver processID) vmID {
	if c.VM == 0 {
		return rand.N[vmID](lastVMID) + 1
	}
	if n := len(c.Processes); n > 0 {
		giver += c.Processes[n-1]
	}
	return (c.VM+vmID(giver)%(lastVMID-1))%lastVMID + 1
}

func (t token) vm() vmID           { return vmID(t >> 34) }
func (t token) state() token       { return t & (3 << 32) }
func (t token) process() processID { return processID(t) }

func (c claim) tokenState() token {
	switch {
	case c.State == claimOwned:
		return tokenOwned
	case c.State == claimLost:
		return tokenLost
	case c.State == claimWaiting && !c.Migrated:
		return tokenFresh
	}
	return 0
}

// token is what the VM carries while a process serves it under this claim.
func (c claim) token(p processID) token { return token(c.VM)<<34 | c.tokenState() | token(p) }

// giveToken tells the VM what its claim is now. It needs h.mu.
func (h *Host) giveToken() {
	if o := &h.own; o.client.SetToken != nil && o.claim.State != "" {
		o.client.SetToken(uint64(o.claim.token(processID(h.run))))
	}
}

// passTo returns the claim of a VM that attaches to a process, given the last one in the record.
func (c claim) passTo(client block.Client, self processID) claim {
	t, run, next := token(client.Token), processID(client.Run), c.nextVM(self)
	// A VM with a run and no token comes from a build that gives none.
	unmarked := t == 0 && run == 0
	// The process that gave this token died before it stored the record.
	unstored := c.VM != 0 && t.vm() == c.nextVM(t.process())
	same := unmarked || t.vm() == c.VM || unstored && t.state() == c.tokenState()
	switch {
	case !client.Resumed:
		t, c = 0, c.restart(claimWaiting)
		c.Migrated = client.Migrated
	case same && c.State != "":
	case t.state() == tokenLost:
		c = c.restart(claimLost)
		c.Taker = "another writer"
	case !same && !unstored && c.VM != 0 && t.state() != tokenFresh:
		c = c.restart(claimLost)
		c.Taker = "another VM on the same socket"
	case t.state() == tokenOwned && t.process() == run:
		c = c.restart(claimOwned)
	case t.state() == tokenFresh && t.process() == run:
		c = c.restart(claimWaiting)
	default:
		c = c.restart(claimResumed)
	}
	switch {
	case client.SetToken == nil:
		c.VM = 0
	case c.VM == 0 || t.vm() != c.VM:
		c.VM = next
	}
	for _, p := range []processID{t.process(), run} {
		if p != 0 {
			c.addProcess(p)
		}
	}
	return c
}
