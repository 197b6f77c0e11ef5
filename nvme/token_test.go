package nvme

import (
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// Two QEMUs reconnect to one socket, and the second wins the race after a restart.
func TestAVMThatAnotherDisplacedOnItsOwnSocketDoesNotResume(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, _ string) {
		for _, c := range []struct{ hasToken, secondLeaves bool }{{true, true}, {true, false}, {false, true}} {
			n := b.boot("a")
			n.completes(n.send(filled(0, 'a')), takeoverLimit())
			first := block.Client{Resumed: true, Run: n.host.Run()}
			if c.hasToken {
				first.Token = n.token
			}
			n.terminate()
			n.crash()
			if n.start(block.Client{}).writes('b'); c.secondLeaves {
				n.leave()
				n.attach(first)
			} else {
				n.crash()
				n.start(first)
			}
			n.waits(n.send(filled(0, 'A')), time.Minute)
			n.wantWriter(WriterLost, "same socket")
			n.leave()
			n.crash()
		}
	})
}

func TestAVMThatIsDroppedAndReconnectsGoesOn(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, _ string) {
		n := b.boot("a")
		n.leave()
		n.attach(block.Client{Resumed: true, Token: n.token})
		n.writes('a')
	})
}

func TestALostVMStaysLostWhenItReconnects(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		first := b.boot("a")
		first.pause()
		second := b.boot(rival)
		second.writes('b')
		second.leave()
		first.resume()
		first.leave()
		first.attach(block.Client{Resumed: true, Token: first.token})
		first.waits(first.send(filled(0, 'A')), time.Minute)
		first.wantWriter(WriterLost, "taken by")
	})
}

func TestALostVMStaysLostWithNoStateFile(t *testing.T) {
	for _, noticed := range []bool{true, false} {
		eachProtection(t, func(t *testing.T, b *bed, rival string) {
			first := b.node("a", 1)
			first.options.StateFile = ""
			first.start(block.Client{}).writes('a')
			if first.pause(); !noticed {
				first.terminate()
			}
			second := b.boot(rival)
			second.writes('b')
			if second.pause(); noticed {
				first.resume()
			}
			first.restart().waits(first.send(filled(0, 'A')), time.Minute)
			second.resume()
			second.writes('B')
		})
	}
}

// The earlier build drops the writer from the state file, and puts its run in the inflight area.
func TestAnUpgradeAfterARollbackDoesNotStall(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, _ string) {
		n := b.boot("a")
		n.terminate()
		n.crash()
		b.files["a"] = []byte(`{"version":1,"boot_id":"` + n.process.Boot() + `","run":"77","clean":true,"fence_time_ms":15500,"fences":[]}`)
		b.pass(time.Minute)
		n.start(block.Client{Resumed: true, Run: 77, Token: n.token}).writes('a')
	})
}

// The process dies after it has given the token, and before the record names it.
func TestAVMThatHadNoTokenSurvivesACrashBeforeTheRecordIsStored(t *testing.T) {
	keep := func(uint64) {}
	stored := claim{State: claimOwned, VM: 9, Key: 5}
	unstored := stored.passTo(block.Client{Resumed: true, SetToken: keep}, 77)
	carrying := func(id vmID) block.Client {
		return block.Client{Resumed: true, Run: 77, Token: uint64(token(id)<<34 | tokenOwned | 77), SetToken: keep}
	}
	if got := stored.passTo(carrying(unstored.VM), 78); got.State != claimOwned || got.Key != stored.Key || got.VM != stored.nextVM(78) {
		t.Errorf("its claim is %+v, want %+v", got, unstored)
	}
	if got := unstored.passTo(carrying(stored.VM), 78); got.State != claimLost {
		t.Errorf("the VM that it was taken for comes back to %+v", got)
	}
}

// Two QEMUs reconnect to one socket. The first connection of one broke before it had a token.
func TestAVMThatWasTakenForAnotherDoesNotResumeAfterThatOneHasWritten(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		owner, n := b.boot(rival), b.boot("a")
		waiter := block.Client{Resumed: true, Run: n.host.Run(), Token: n.token}
		n.crash()
		owner.leave()
		n.start(block.Client{Resumed: true}).completes(n.send(filled(0, 'h')), 2*time.Minute)
		heir := block.Client{Resumed: true, Run: n.host.Run(), Token: n.token}
		n.crash()
		n.start(waiter).completes(n.send(filled(0, 'w')), 2*time.Minute)
		n.crash()
		n.start(heir).waits(n.send(filled(0, 'H')), 2*time.Minute)
	})
}

// A running VM carries its token across upgrades.
func TestTokenLayout(t *testing.T) {
	keep := func(uint64) {}
	for stored, want := range map[uint64]claimState{
		0x24_0000004d: claimResumed, 0x25_0000004d: claimOwned, 0x26_0000004d: claimLost, 0x27_0000004d: claimWaiting,
	} {
		if got := (claim{VM: 9}).passTo(block.Client{Resumed: true, Run: 77, Token: stored, SetToken: keep}, 78); got.State != want || got.VM != 9 {
			t.Errorf("%#x gives %+v, want %s", stored, got, want)
		}
	}
}

func TestTurningSingleWriterOnKeepsARunningVM(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, _ string) {
		n := b.boot("a")
		n.leave()
		n.crash()

		n.options.SingleWriter, n.token = SingleWriterOff, 0
		n.start(block.Client{}).writes('b')
		n.terminate()

		n.options.SingleWriter = SingleWriterAuto
		n.restart().completes(n.send(filled(0, 'c')), time.Minute)
	})
}

func TestADroppedVMNoticesAnotherThatCameAndWentOnItsHost(t *testing.T) {
	for _, b := range []*bed{lockOnly(t), reservable(t)} {
		first := b.boot("a")
		first.writes('a')
		first.leave() // only its connection has ended
		second := b.boot("a2")
		second.writes('b')
		second.leave()
		first.attach(block.Client{Resumed: true, Run: first.host.Run(), Token: first.token})
		first.waits(first.send(filled(0, 'A')), time.Minute)
	}
}

func TestAWaitingVMStillWaitsAfterItReconnects(t *testing.T) {
	eachProtection(t, func(t *testing.T, b *bed, rival string) {
		owner, waiter := b.boot("a"), b.boot(rival)
		b.pass(5 * time.Second)
		waiter.leave() // only its connection has ended
		waiter.attach(block.Client{Resumed: true, Run: waiter.host.Run(), Token: waiter.token})
		b.pass(5 * time.Second)
		owner.leave()
		waiter.completes(waiter.send(filled(0, 'b')), time.Minute)
	})
}

// attachUnstored gives a VM its token in a process that dies before it stores the record.
// It returns the VM as the next process finds it.
func (n *node) attachUnstored(c block.Client) block.Client {
	n.connect()
	record := n.files[n.options.StateFile]
	c.SetToken = func(token uint64) { n.token = token }
	n.run(func() { n.host.Attach(c) })
	run := n.host.Run()
	n.crash()
	n.files[n.options.StateFile] = record
	return block.Client{Resumed: true, Run: run, Token: n.token}
}

func TestAVMThatTheRecordMissedGoesOnUnlessAnotherUsedItsSocket(t *testing.T) {
	for _, vm := range []block.Client{{Resumed: true}, {Migrated: true}} {
		for _, other := range []*block.Client{nil, {}, {Resumed: true}} {
			eachProtection(t, func(t *testing.T, b *bed, _ string) {
				n := b.boot("a")
				n.crash()
				missed := n.attachUnstored(n.attachUnstored(vm))
				if other == nil {
					n.start(missed).completes(n.send(filled(0, 'm')), 2*time.Minute)
					return
				}
				n.start(*other).completes(n.send(filled(0, 'o')), 2*time.Minute)
				n.crash()
				n.start(missed).waits(n.send(filled(0, 'M')), time.Minute)
				n.wantWriter(WriterLost, "same socket")
			})
		}
	}
}

func TestVMsThatTakeTurnsOnOneProcessAreToldApart(t *testing.T) {
	const process = 77
	var record claim
	attach := func(c block.Client) block.Client {
		c.SetToken = func(uint64) {}
		record = record.passTo(c, process)
		record.addProcess(process)
		return block.Client{Resumed: true, Run: process, Token: uint64(record.token(process))}
	}
	fresh := attach(block.Client{})
	migrated := attach(block.Client{Migrated: true})
	attach(fresh)
	if attach(migrated); record.State != claimLost {
		t.Errorf("a VM comes back after another to %+v", record)
	}
}

func TestAMigratedVMThatTheRecordMissedDoesNotInheritItsClaim(t *testing.T) {
	keep := func(uint64) {}
	stored := claim{State: claimOwned, VM: 9, Key: 5}
	missed := stored.passTo(block.Client{Migrated: true, SetToken: keep}, 77)
	back := block.Client{Resumed: true, Run: 77, Token: uint64(missed.token(77)), SetToken: keep}
	if got := stored.passTo(back, 78); got.State != claimResumed || got.Key != 0 {
		t.Errorf("its claim is %+v", got)
	}
}
