package qualify

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

const (
	guestMemory = 16 * units.MiB
	// largestRequest has more scattered pages than a command's descriptors or a list key take.
	largestRequest = 256 * units.KiB
	depth          = 8
	// discardEvery is how many requests there are for each whose pages were just discarded.
	discardEvery = 16
	// leastRequests keeps a load on a slow machine from ending before it has tried anything.
	leastRequests = 8 * discardEvery
	// inFlight is how many requests may be open.
	inFlight = workers * depth
)

func isCorruption(err error) bool { return errors.Is(err, loadtest.ErrCorrupt) }

func (r *run) verifyAll(ctx context.Context) error {
	cases := tcpCases
	if r.overRDMA() {
		cases = rdmaCases(r.Modes, hasListKeys(r.device))
		r.leaveOut("Guest memory on huge pages was not verified.")
		if len(r.Modes) > 0 {
			r.leaveOut("The modes that --reg-modes does not name were verified only as far as the default settings use them.")
		}
	}
	for i, with := range cases {
		r.say("Verifying %d of %d, %s: ", i+1, len(cases), settingsName(with.String()))
		c, err := r.verify(ctx, with)
		if ctx.Err() != nil {
			r.say("interrupted\n")
			return ctx.Err()
		}
		r.say("%s\n", c.Result)
		if r.report.Cases = append(r.report.Cases, c); isFatal(err) {
			return err
		}
	}
	return nil
}

// verify also returns the error of a case that did not end well.
func (r *run) verify(ctx context.Context, with settings) (Case, error) {
	c := Case{settings: with, Settings: with.String(), Result: Passed, Log: []string{}, CopiedByReason: map[string]uint64{}}
	if objection := with.objection(r.device); objection != "" {
		c.Result, c.Detail = RuledOut, objection
		return c, nil
	}
	log, err := r.withSession(ctx, with, r.Overwrite, func(s *session) error { return s.verify(&c) })
	switch c.Log = log.lines(); {
	case isCorruption(err) && !r.Overwrite:
		c.Result, c.Detail = Failed, err.Error()+", unless somebody has written to the volume during the run"
	case isFatal(err) && !isCorruption(err):
		c.Result, c.Detail = Unfinished, err.Error()
	case err != nil:
		c.Result, c.Detail = Failed, err.Error()
	}
	return c, err
}

func (s *session) verify(c *Case) error {
	// Two regions, so that some buffers cross from one registration to another.
	vm, err := s.attach(frontend.Options{Queues: workers, Memory: frontend.MemoryOptions{Size: guestMemory, Regions: 2}})
	if err != nil {
		return err
	}
	defer vm.Close()
	if s.describe(c); c.Result == RuledOut {
		return nil
	}
	defer s.describe(c) // a registration that fails under load changes the mode

	// A new seed, or a lost write would pass for what an earlier case left there.
	load := loadtest.Load{Seed: rand.Uint64(), Depth: depth, MaxSize: largestRequest, PunchEvery: discardEvery, EndOnHangUp: true}
	least, writes := uint64(leastRequests), s.run.Overwrite
	if load.Contents = s.run.contents; writes {
		load.Offset, load.Length = spared, s.run.rangeLength()
		least += load.Length / largestRequest // that fill the range
	}
	v, err := loadtest.NewVerifier(vm, load)
	if err != nil {
		return err
	}
	err = s.underLoad(c, v.Run, func(ctx context.Context) error {
		for sleep(ctx, s.run.Duration); v.Completed() < least && ctx.Err() == nil; {
			sleep(ctx, pollInterval)
		}
		return nil
	})
	if err != nil {
		return err
	}
	// A write in flight raises a fence, which on many targets stands for over ten seconds.
	// That is the same in every mode, so only one case waits for it.
	during := v.Reread
	if c.settings == defaults {
		during = v.Run
	}
	if err := s.underLoad(c, during, func(ctx context.Context) error { return s.reconnect(ctx, v) }); err != nil {
		return fmt.Errorf("across a reconnect: %w", err)
	}
	if writes {
		if err := v.Check(vm); err != nil {
			return fmt.Errorf("seed %d, reading the range back: %w", load.Seed, err)
		}
	}
	return nil
}

// underLoad runs a load for as long as f takes. The context of f ends if the load fails.
func (s *session) underLoad(c *Case, load func(context.Context) (loadtest.Report, error), f func(context.Context) error) error {
	ctx, stop := context.WithCancel(s.ctx)
	defer stop()
	var (
		running sync.WaitGroup
		report  loadtest.Report
		failure error
	)
	running.Go(func() {
		defer stop()
		report, failure = load(ctx)
	})
	err := f(ctx)
	stop()
	running.Wait()
	c.Requests += report.Requests
	c.BytesChecked += report.BytesChecked
	c.BytesWritten += report.BytesWritten
	c.Discards += report.Punches
	c.LongestPause = max(c.LongestPause, report.LongestPause.Seconds())
	switch {
	case failure != nil:
		return failure
	case err != nil:
		return err
	}
	return context.Cause(s.ctx)
}

// reconnect cuts the connection under a load, and returns once that has gone on for a while.
func (s *session) reconnect(ctx context.Context, v *loadtest.Verifier) error {
	await := func(what string, done func() bool) error {
		return s.await(what, func() bool { return ctx.Err() != nil || done() })
	}
	progress := func(requests uint64) error {
		goal := v.Completed() + requests
		return await("requests to complete", func() bool { return v.Completed() >= goal })
	}
	if err := progress(1); err != nil {
		return err
	}
	if err := s.trouble(); err != nil {
		return err
	}
	s.expectsReconnects.Store(true)
	s.path.cut()
	if err := await("a new connection", func() bool { return s.host.Status().Reconnects > 0 }); err != nil {
		return err
	}
	if err := progress(2 * inFlight); err != nil {
		return err
	}
	// A drain takes a connection of its own.
	if status := s.host.Status(); status.Reconnects > 1 && status.FencesRaised == 0 {
		return errors.New("the new connection broke by itself: " + s.log.lastError())
	}
	return nil
}

// describe says how the session has moved its data, and rules the case out if that is
// not as its settings ask.
func (s *session) describe(c *Case) {
	status := s.host.Status()
	c.BytesZeroCopy, c.CopiedByReason, c.Reconnects = status.BytesZeroCopy, status.CopiedByReason, status.Reconnects
	rdma := s.rdma.Status()
	if len(rdma.Devices) == 0 {
		return
	}
	d, with := rdma.Devices[0], c.settings
	c.RegMode, c.Protection, c.StalePins, c.Evictions = rdma.RegMode, rdma.Protection, rdma.StalePins, rdma.Evictions
	c.ListKeys = d.ListKeys && c.RegMode != string(rdmaclient.Bounce)
	switch {
	case with.mode != "" && (c.RegMode != string(with.mode) || rdma.Fallbacks > 0):
		c.Result, c.Detail = RuledOut, s.log.whyNot(with.mode)
	case with.protect != "" && c.Protection != string(with.protect):
		c.Result, c.Detail = RuledOut, "memory windows did not pass the self-test on this path"
	case d.WholePagesOnly:
		c.wholePages, c.Detail = true, "broken for partial pages, which were copied; the default settings do not use it"
	case with == defaults && c.RegMode != string(rdmaclient.Direct):
		c.Detail = "direct was passed over: " + s.log.whyNot(rdmaclient.Direct)
	}
}
