package control

import "fmt"

// Health is a verdict on a disk. Greater is worse.
type Health int

// The verdicts. A disk with no VM is healthy, and past errors do not count.
const (
	Healthy  Health = iota
	Degraded        // serves I/O, with a path down
	Down            // cannot serve some or all I/O
)

// Health judges the disk as it is now.
func (s *Status) Health() Health {
	switch {
	case s.State != StateLive && s.State != StateDegraded, s.FrontEnd.BrokenRings > 0, s.FrontEnd.Problem != "", s.Writer.Problem != "":
		return Down
	case len(s.problems()) > 0:
		return Degraded
	}
	return Healthy
}

func (s *Status) problems() (found []string) {
	if s.StartError != "" {
		return []string{"the disk cannot start: " + s.StartError}
	}
	if s.Oldest.Stuck {
		found = append(found, s.Oldest.describe())
	}
	if s.Writer.Problem != "" {
		found = append(found, s.Writer.Problem)
	}
	if s.Full {
		found = append(found, "the target has no space left; writes wait until its pool is grown, or space is freed")
	}
	switch s.State {
	case StateConnecting:
		found = append(found, "the target has not been reached yet; requests wait")
	case StateWaiting:
		if s.Writer.Problem == "" && !s.Full || s.LivePaths() == 0 {
			found = append(found, "no path is usable; requests wait for one")
		}
	case StateFailed:
		found = append(found, "storage is lost; requests fail")
	}
	for _, p := range s.Paths {
		if p.State == StateLive && p.Error == "" {
			continue
		}
		text := fmt.Sprintf("path %s %s is down", p.Transport, p.Address)
		if p.Error != "" {
			text += ": " + p.Error
		}
		found = append(found, text)
	}
	if s.State == StateDegraded && len(found) == 0 {
		found = append(found, "a path cannot carry I/O")
	}
	if s.FrontEnd.Problem != "" {
		found = append(found, s.FrontEnd.describeProblem())
	}
	if n := s.FrontEnd.BrokenRings; n > 0 {
		found = append(found, fmt.Sprintf("the guest corrupted %d of its virtqueues; reset the device or reboot the guest", n))
	}
	return found
}
