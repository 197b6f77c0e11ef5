package vhostuser

import (
	"errors"
	"fmt"
	"io"
	"time"
)

var errNoStart = errors.New("could not start")

// fail records why a ring could not start.
func (v *vring) fail(cause error) error {
	err := fmt.Errorf("ring %d %w: %w", v.index, errNoStart, cause)
	v.failure = err.Error()
	return err
}

// noteRefusal records a message that failed. While no ring runs, that keeps them from
// starting: the front end gives up, or goes on without what it meant to set.
func (s *session) noteRefusal(r request, err error) {
	s.lastRefusal = time.Now()
	switch {
	case errors.Is(err, errRefused), errors.Is(err, io.EOF):
	case errors.Is(err, errNoStart):
		s.badSetUp = err.Error() // QEMU 10 stops the ring before it hangs up
	case s.running == 0:
		s.badSetUp = fmt.Sprintf("its rings could not start, because %v failed: %v", r, err)
	}
}

// noteStart forgets the failures that a ring's start has disproved.
func (s *session) noteStart(v *vring) { v.failure, s.badSetUp, s.problem = "", "", "" }

// startFailure says why a ring that the front end wanted does not run, if one does not.
func (s *session) startFailure() string {
	if s.refused {
		return s.problem
	}
	if s.badSetUp != "" {
		return s.badSetUp
	}
	for _, v := range s.vrings {
		if v != nil && v.failure != "" {
			return v.failure
		}
	}
	return ""
}
