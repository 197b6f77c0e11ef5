package localdisk

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// Syncer makes a disk's completed writes durable. After a failure Linux drops the
// dirty pages and reports that once, to one caller; so calls take turns, and a
// failure stands for good. The zero value is ready.
type Syncer struct {
	asked  atomic.Uint64
	mu     sync.Mutex
	served uint64
	err    error // the first
}

// Sync calls flush, unless another caller's began after this one arrived.
func (s *Syncer) Sync(flush func() error) error {
	ticket := s.asked.Add(1)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil && ticket > s.served {
		s.served = s.asked.Load()
		if err := flush(); err != nil {
			s.err = fmt.Errorf("writes were lost, so every flush fails until the sidecar restarts: %w", err)
		}
	}
	return s.err
}
