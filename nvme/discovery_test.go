package nvme

import (
	"context"
	"fmt"
	"testing"
	"time"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// discoveryWatch is what a watcher has reported so far.
type discoveryWatch struct {
	entries []DiscoveryEntry
	reports int
	ended   error
}

// wakeless ends without waking anybody, which would take a goroutine outside the simulation.
type wakeless struct{ context.Context }

func (wakeless) Done() <-chan struct{} { return nil }

func (b *bed) watchDiscovery() *discoveryWatch {
	w := new(discoveryWatch)
	ctx, cancel := context.WithCancel(context.Background())
	b.t.Cleanup(func() {
		cancel()
		b.pass(2 * discoveryRecheck)
	})
	b.process.Go(func() {
		w.ended = watchDiscovery(wakeless{ctx}, b.process, simDialer{b.links[0], b.process}, b.options, func(entries []DiscoveryEntry) {
			w.entries = entries
			w.reports++
		})
	})
	b.pass(time.Second)
	return w
}

func TestAChangeOfTheDiscoveryLogIsNoticed(t *testing.T) {
	refuse := func(opcode uint8) func(uint16, *spec.SQE) spec.Status {
		return func(_ uint16, e *spec.SQE) spec.Status {
			if e.Opcode() == opcode {
				return spec.StatusInvalidOpcode | spec.DoNotRetry
			}
			return spec.StatusOK
		}
	}
	const polled = discoveryPoll + time.Second
	for name, c := range map[string]struct {
		service     faketarget.DiscoveryService
		answer      func(uint16, *spec.SQE) spec.Status
		within      time.Duration
		connections int
	}{
		"by an event":                   {faketarget.DiscoveryEvents, nil, time.Second, 1},
		"with no events":                {faketarget.DiscoveryQuiet, nil, polled, 1},
		"with no lasting connection":    {faketarget.DiscoveryBrief, nil, polled, 0},
		"where events cannot be set":    {faketarget.DiscoveryEvents, refuse(spec.AdminSetFeatures), polled, 1},
		"where events are refused":      {faketarget.DiscoveryEvents, refuse(spec.AdminAsyncEvent), polled, 1},
		"where keep-alives are refused": {faketarget.DiscoveryQuiet, refuse(spec.AdminKeepAlive), polled, 0},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, "tcp")
			b.subsystem.Discovery, b.links[0].answer = c.service, c.answer
			w := b.watchDiscovery()
			for want := 2; want <= 4; want++ {
				b.subsystem.AddPort("tcp", fmt.Sprint("192.0.2.", want), "4420")
				b.deliverEvents()
				if b.pass(c.within); len(w.entries) != want || w.ended != nil {
					t.Fatalf("%d entries, want %d (%v)", len(w.entries), want, w.ended)
				}
			}
			if got := b.subsystem.Controllers(); got != c.connections || w.reports > 6 {
				t.Errorf("%d connections, after %d readings", got, w.reports)
			}
		})
	}
}

func TestAMissedDiscoveryEventIsMadeUpFor(t *testing.T) {
	b := newBed(t, "tcp")
	b.subsystem.Discovery = faketarget.DiscoveryEvents
	w := b.watchDiscovery()
	b.subsystem.AddPort("tcp", "192.0.2.2", "4420")
	b.links[0].conns[0].queue.TakeEvent()
	if b.pass(discoveryRecheck); len(w.entries) != 2 {
		t.Errorf("%d entries (%v)", len(w.entries), w.ended)
	}
}

func TestEndlessDiscoveryEventsAreTakenSlowly(t *testing.T) {
	b := newBed(t, "tcp")
	b.subsystem.Discovery = faketarget.DiscoveryEvents
	w := b.watchDiscovery()
	for range 100 {
		b.links[0].port.SetListed(true)
		b.deliverEvents()
		b.pass(20 * time.Millisecond)
	}
	if w.reports > 12 || w.ended != nil {
		t.Errorf("%d readings in two seconds (%v)", w.reports, w.ended)
	}
}

func TestASilentDiscoveryServiceIsNoticed(t *testing.T) {
	b := newBed(t, "tcp")
	b.subsystem.Discovery = faketarget.DiscoveryEvents
	w := b.watchDiscovery()
	b.links[0].silent = true
	b.pass(2 * DefaultKeepAlive)
	wantError(t, w.ended, "keep-alive")
}

func TestADiscoveryLogThatShrinksWhileItIsReadIsReadAgain(t *testing.T) {
	b := newBed(t, "tcp")
	b.subsystem.MDTS = 1 // 8 entries in a command
	var more []*faketarget.Port
	for i := range 20 {
		more = append(more, b.subsystem.AddPort("tcp", fmt.Sprint("192.0.2.", i), "4420"))
	}
	reads := 0
	b.links[0].answer = func(_ uint16, e *spec.SQE) spec.Status {
		if e.Opcode() == spec.AdminGetLogPage {
			if reads++; reads == 2 {
				for _, p := range more {
					p.SetListed(false)
				}
			}
		}
		return spec.StatusOK
	}
	b.run(func() {
		if entries, err := discover(context.Background(), b.process, simDialer{b.links[0], b.process}, b.options); len(entries) != 1 || err != nil {
			t.Errorf("%d entries (%v)", len(entries), err)
		}
	})
}
