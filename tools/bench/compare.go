package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
)

// trial is one side of a comparison. Of its load's times, Duration is what a round
// measures, and Warmup what precedes each turn.
type trial struct {
	name    string
	backend *backend
	load    bench.Options
	gauge   gauge
}

const (
	// turnLength is a turn's measured part, in warm-ups. Turns are short because
	// the speed of a shared machine changes from one second to the next.
	turnLength = 4
	// firstWarmup is in warm-ups too. It covers the registration of guest memory.
	firstWarmup = 10
)

// row gives the same load to each backend.
func (s *session) row(name string, how method, load bench.Options, backends ...*backend) error {
	var trials []*trial
	for _, b := range backends {
		if b != nil {
			trials = append(trials, &trial{name: b.name, backend: b, load: load})
		}
	}
	return s.compare(name, how, trials...)
}

// compare attaches to every backend, and has them take turns. The order rotates, and
// is backwards every other time, so that none always follows the same other.
func (s *session) compare(row string, how method, trials ...*trial) error {
	trials = slices.DeleteFunc(trials, func(t *trial) bool { return !s.backends.MatchString(t.name) })
	if !s.rows.MatchString(row) || len(trials) == 0 {
		return nil
	}
	say("%s: %s", s.part, row)
	inTurn := func(order []*trial, step func(*trial) error) error {
		return each(order, func(t *trial) error { return s.try(row, t, step) })
	}
	warmup, round := trials[0].load.Warmup, cmp.Or(s.duration, trials[0].load.Duration)
	turns := max(int(round/(turnLength*warmup)), 1)

	err := inTurn(trials, func(t *trial) (err error) {
		how := how
		if t.backend.how != nil {
			how = t.backend.how
		}
		if t.gauge, err = how(s, t.backend, t.load); err == nil && t.backend.attached != nil {
			err = t.backend.attached()
		}
		if err == nil {
			err = t.gauge.warm(min(firstWarmup*warmup, time.Second))
		}
		return err
	})
	for i := 0; i < s.runs*turns && err == nil; i++ {
		order := slices.Concat(trials[i%len(trials):], trials[:i%len(trials)])
		if i%2 == 1 && len(order) > 2 {
			slices.Reverse(order)
		}
		err = inTurn(order, func(t *trial) error { return t.turn(warmup, round/time.Duration(turns)) })
		if err == nil && (i+1)%turns == 0 {
			err = inTurn(trials, func(t *trial) error { return s.record(row, t) })
		}
	}
	if err != nil {
		return err
	}
	return inTurn(trials, func(t *trial) error {
		defer time.Sleep(50 * time.Millisecond) // for it to see its front end leave
		return t.gauge.close()
	})
}

func (t *trial) turn(warmup, duration time.Duration) error {
	if t.backend.during == nil {
		return t.gauge.turn(warmup, duration)
	}
	end, err := t.backend.during()
	if err != nil {
		return err
	}
	return cmp.Or(t.gauge.turn(warmup, duration), end())
}

func (s *session) record(row string, t *trial) error {
	v, err := t.gauge.take()
	if err != nil {
		return err
	}
	return s.results.Encode(sample{Part: s.part, Row: row, Backend: t.name, Values: v})
}

// try runs a step while the trial's backend is awake.
func (s *session) try(row string, t *trial, step func(*trial) error) error {
	err := s.wake(t.backend)
	if err == nil {
		err = step(t)
		t.backend.rest()
	}
	switch {
	case s.ctx.Err() != nil:
		return errors.New("interrupted")
	case err != nil:
		return fmt.Errorf("%s, on %s: %w\n%s", row, t.name, err, t.backend.logTail())
	}
	return nil
}
