package checkpoint

import "time"

// Nothing holds a local file while its VM is paused or its sidecar is down. Its stamp, the
// time of its last write in nanoseconds, shows whether somebody has written meanwhile.
// Other storage has the stamp 0.

// A crash leaves no last stamp. So the maps have a lease, and the sidecar had died before its end.
const leaseTime, leaseRenewal = 500 * time.Millisecond, 100 * time.Millisecond

// Unlocked notes the stamp, as the disk gives up its lock.
func (s *Set) Unlocked(stamp uint64) {
	s.mu.Lock()
	held := s.onFile
	s.onFile = false
	if s.mu.Unlock(); held {
		s.each(func(c *Checkpoint) { c.header.stamp.Store(stamp) })
	}
}

// Locked breaks the checkpoints if the file was written since the disk last had its lock.
func (s *Set) Locked(stamp uint64) {
	s.each(func(c *Checkpoint) {
		before, lease := c.header.stamp.Load(), c.header.lease.Load()
		if before != 0 && stamp != before || before == 0 && lease != 0 && stamp > lease {
			s.setBroken(c, OtherWriter)
		}
	})
	s.Switched(stamp)
}

// Switched says that the disk has the lock of other storage now.
func (s *Set) Switched(stamp uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.onFile = stamp != 0
	s.renewLease()
	for _, c := range s.all {
		c.touch(func() { c.header.stamp.Store(0) })
	}
}

// renewLease needs s.mu.
func (s *Set) renewLease() {
	if s.renewal != nil {
		s.renewal.Stop()
	}
	if !s.onFile || len(s.all) == 0 {
		return
	}
	for _, c := range s.all {
		c.touch(func() { c.header.lease.Store(uint64(time.Now().Add(leaseTime).UnixNano())) })
	}
	s.renewal = time.AfterFunc(leaseRenewal, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.renewLease()
	})
}
