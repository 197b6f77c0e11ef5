package nvme

import (
	"encoding/json"
	"errors"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func TestACrashedProcessIsDrainedInsteadOfWaitedOut(t *testing.T) {
	for _, p := range []faketarget.Personality{faketarget.Linux, faketarget.SPDK} {
		n := newVolume(t, p, faketarget.Namespace{Reservations: true}).boot("a")
		run := n.host.Run()
		n.restart().completes(n.send(replay(0)), time.Second)
		n.run(func() { n.host.Recovered(run) })
		if n.writes('n'); len(n.host.Status().Fences) != 0 || n.host.Status().LateWrites != LateWritesDrain {
			t.Errorf("%s: %+v", p.Model, n.host.Status())
		}
	}
}

func TestATargetThatDoesNotDrainGetsTheTimer(t *testing.T) {
	n := newVolume(t, faketarget.OldSPDK, faketarget.Namespace{Reservations: true}).boot("a")
	n.restart().waits(n.send(write(0)), fenceTime()-time.Second)
}

func TestADrainWaitsForAWriteHoweverLate(t *testing.T) {
	for name, c := range map[string]struct {
		paths int
		lose  func(*node, *block.Request)
	}{
		"timeout":  {1, func(*node, *block.Request) {}},
		"cut":      {1, func(n *node, _ *block.Request) { n.links[0].cut() }},
		"failover": {2, func(n *node, old *block.Request) { n.links[0].cut(); n.completes(old, time.Second) }},
		"failover for good": {2, func(n *node, old *block.Request) {
			n.links[0].refusing = true
			n.links[0].cut()
			n.completes(old, time.Second)
		}},
		"crash": {1, func(n *node, _ *block.Request) { n.restart() }},
		"two crashes": {1, func(n *node, _ *block.Request) {
			n.restart().pass(time.Second)
			n.restart()
		}},
		"a second cut": {1, func(n *node, _ *block.Request) {
			n.links[0].cut()
			n.pass(time.Second)
			n.links[0].cut()
		}},
	} {
		for _, p := range []faketarget.Personality{faketarget.Linux, patientSPDK} {
			t.Run(p.Model+"/"+name, func(t *testing.T) {
				b := newVolume(t, p, faketarget.Namespace{Reservations: true})
				b.subsystem.ReusesIDs = true
				n, old := b.node("a", c.paths), filled(0, 'o')
				for _, standby := range n.links[1:] {
					standby.transport = "tcp"
				}
				land := n.start(block.Client{}).strand(old)
				c.lose(n, old)
				b.pass(DefaultIOTimeout + time.Second)
				newer := n.send(filled(0, 'n'))
				n.waits(newer, 20*time.Minute)
				land()
				n.completes(newer, fenceTime()+5*time.Second)
				if b.pass(time.Minute); len(b.ns.Registrants()) != 1 || len(n.host.Status().Fences) != 0 {
					t.Errorf("%v; %+v", b.ns.Registrants(), n.host.Status())
				}
			})
		}
	}
}

func TestTheInflightAreaNamesWhomToDrainWhenThereIsNoRecord(t *testing.T) {
	b := newVolume(t, patientSPDK, faketarget.Namespace{Reservations: true})
	n := b.boot("a")
	land := n.strand(filled(0, 'o'))
	delete(n.files, "a")
	newer := n.restart().send(filled(0, 'n'))
	n.waits(newer, 20*time.Minute)
	land()
	n.completes(newer, time.Second)
}

// A controller is unknown to every host but its own, and to every other server.
func TestOnlyALostControllersOwnHostAndPathCanShowThatItHasEnded(t *testing.T) {
	t.Run("another host NQN", func(t *testing.T) {
		n := watchable(t).boot("a")
		n.strand(filled(0, 'o'))
		n.options.HostNQN += "-renamed"
		n.restart().waits(n.send(write(0)), fenceTime()-3*time.Second)
	})
	t.Run("another path", func(t *testing.T) {
		n, old := watchable(t).node("a", 2), write(0)
		n.links[1].transport = "tcp"
		land := n.start(block.Client{}).strand(old)
		n.links[0].refusing = true
		n.links[0].cut()
		n.completes(old, time.Second)
		land()
		newer := n.send(write(0))
		n.waits(newer, 5*time.Second)
		n.links[0].refusing = false
		n.completes(newer, 3*time.Second)
	})
}

func TestAPauseWaitsForALostControllerToEnd(t *testing.T) {
	b := watchable(t)
	n := b.boot("a")
	land := n.strand(write(0))
	n.cancel = true
	n.waiter.Wake()
	b.pass(time.Second)
	start := b.now
	b.after(10*time.Minute, land)
	if n.pause(); (b.now - start - 10*time.Minute).Abs() > 2*time.Second {
		t.Errorf("the pause took %v", b.now-start)
	}
}

func TestAPauseKeepsTheReservationUntilItsWritesAreDrained(t *testing.T) {
	b := newVolume(t, patientSPDK, faketarget.Namespace{Reservations: true})
	source, old := b.boot("a"), filled(0, 'o')
	land := source.strand(old)
	source.cancel = true
	source.waiter.Wake()
	b.pass(time.Second)
	start := b.now
	if source.pause(); b.now-start > fenceTime()+stopPatience || !errors.Is(old.Err, block.ErrCanceled) {
		t.Errorf("the pause took %v, and the write returned %v", b.now-start, old.Err)
	}
	destination := b.node("b", 1).start(block.Client{Migrated: true})
	newer := destination.send(filled(0, 'n'))
	destination.waits(newer, 10*time.Minute)
	land()
	destination.completes(newer, takeoverLimit())
	b.wantBlock('n')
}

func TestATimedFenceDoesNotExpireDuringAStall(t *testing.T) {
	for name, lose := range map[string]func(*node){
		"timeout": func(*node) {},
		"crash":   func(n *node) { n.restart() },
		"cancel": func(n *node) {
			n.cancel = true
			n.waiter.Wake()
		},
		"host reboot": func(n *node) {
			n.crash()
			n.process.bootedAt = n.now
			n.pass(30 * time.Second)
			n.start(block.Client{})
		},
		"one queue": func(n *node) {
			n.subsystem.IOQueues, n.cancel = 1, true
			n.waiter.Wake()
		},
		"no queue to spare": func(n *node) {
			n.subsystem.IOQueues, n.options.Queues = 2, 2
			n.crash()
			n.start(block.Client{})
		},
		"the stall begins later": func(n *node) {
			n.stalledUntil = 0
			n.links[0].cut()
			n.pass(5 * time.Second)
			n.stalledUntil = n.now + 2*time.Minute
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := lockOnly(t)
			n := b.boot("a")
			land := n.strand(filled(0, 'o'))
			b.stalledUntil = b.now + 2*time.Minute
			lose(n)
			b.pass(b.stalledUntil - b.now + time.Second)
			newer := n.send(filled(0, 'n'))
			n.waits(newer, 10*time.Second)
			land()
			n.completes(newer, 10*time.Second)
			b.wantBlock('n')
		})
	}
}

// Reads and flushes may get through where writes do not.
func TestAFenceOutlastsItsSlowReplay(t *testing.T) {
	b := lockOnly(t)
	n, old := b.boot("a"), filled(0, 'o')
	n.options.IOTimeout = time.Hour
	land := n.strand(old)
	n.links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
		if queue != 0 && e.Opcode() == spec.IOWrite {
			return spec.StatusPathError
		}
		return spec.StatusOK
	}
	n.links[0].cut()
	n.waits(old, 40*time.Second)
	n.links[0].answer = nil
	n.completes(old, 2*time.Second)
	newer := n.send(filled(0, 'n'))
	n.waits(newer, 10*time.Second)
	land()
	n.completes(newer, fenceTime()-5*time.Second)
}

func TestAPauseWaitsOutAStallButNotAnOutage(t *testing.T) {
	for _, stall := range []time.Duration{0, 5 * time.Minute} {
		b := lockOnly(t)
		n := b.boot("a")
		n.strand(write(0))
		b.stalledUntil, n.links[0].refusing, n.cancel = b.now+stall, stall == 0, true
		n.waiter.Wake()
		b.pass(time.Second)
		start := b.now
		if n.pause(); (b.now - start - stall - fenceTime()).Abs() > 2*time.Second {
			t.Errorf("with a stall of %v the pause took %v", stall, b.now-start)
		}
	}
}

func TestStoredFencesSurviveASuspend(t *testing.T) {
	b := lockOnly(t)
	n, old := b.node("a", 1), write(0)
	n.process.suspended = 10 * time.Minute
	n.start(block.Client{}).strand(old)
	n.links[0].cut()
	n.completes(old, time.Second)
	n.terminate()
	n.restart().waits(n.send(write(0)), fenceTime()-3*time.Second)
}

func TestFenceTimeWhenTheTargetWillNotSayItsTimeout(t *testing.T) {
	b := newBed(t, "rdma")
	b.subsystem.KeepAliveStep = 30_000
	b.links[0].answer = func(queue uint16, e *spec.SQE) spec.Status {
		if queue == 0 && e.Opcode() == spec.AdminGetFeatures {
			return spec.StatusInternal
		}
		return spec.StatusOK
	}
	if b.open(); b.host.fenceTime != profile.Lingers(30*time.Second)+fenceMargin {
		t.Errorf("a fence lasts %v", b.host.fenceTime)
	}
}

// storedWithWriter has every field that has been added to version 1.
const storedWithWriter = `{"version":1,"boot_id":"first","run":"77","clean":false,"fence_time_ms":15500,"fences":[` +
	`{"offset":4096,"length":512,"until_uptime_ms":9000,"registrant":"8330449847849792","unconfirmed":true,"stalled":true,` +
	`"controllers":[{"path":"rdma 192.0.2.1:4420","id":4}]}],` +
	`"volume":{"subsystem":"nqn.2026-01.com.example:disk","namespace_id":3,"id":"eui.0102030405060708"},` +
	`"writer":{"state":"owned","vm":9,"migrated":true,"registrant":"8330449847849793","persistent":true,"taker":"somebody","grant":"5","processes":[76,77]},` +
	`"controllers":[{"path":"rdma 192.0.2.1:4420","id":5}],"host_nqn":"nqn.2026-01.com.example:host"}`

func TestRecordWithAVolumeAndAWriter(t *testing.T) {
	r, err := parseRecord([]byte(storedWithWriter))
	if again, _ := json.Marshal(r); err != nil || string(again) != storedWithWriter {
		t.Fatalf("%v; it is now written as %s", err, again)
	}
	fences := r.inherit("second", time.Hour, time.Hour)
	if len(fences) != 2 || fences[0].drain != r.Fences[0].Drain || !fences[0].stalled || fences[1].drain != r.Claim.Key || fences.last() != never ||
		fences[0].watch.left[0].Number != 4 || fences[1].watch.left[0].Number != 5 {
		t.Errorf("long after a reboot: %+v", fences)
	}
}
