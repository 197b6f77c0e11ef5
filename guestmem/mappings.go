package guestmem

import (
	"sync"

	"golang.org/x/sys/unix"
)

// Mappings lets regions share a mapping where they cover the same part of the same file,
// as those of one VM's disks do. The zero value is ready, and safe for concurrent use.
type Mappings struct {
	mu     sync.Mutex
	shared map[fileRange]*sharedMapping
}

type fileRange struct {
	file         FileID
	offset, size uint64
}

type sharedMapping struct {
	of    *Mappings
	owner *Region // has the mapping, and is nobody else's
	users int
}

// NewRegion is like the function [NewRegion]. The mapping goes with the last of its regions.
func (m *Mappings) NewRegion(fd int, l Layout) (*Region, error) {
	// Mapping it in any case shows that this descriptor allows it.
	fresh, err := NewRegion(fd, l)
	var st unix.Stat_t
	if err != nil || unix.Fstat(fd, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return fresh, err // a device may give other memory at each open
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.shared[fresh.fileRange()]
	if s != nil {
		_ = fresh.Close()
	} else {
		if s = (&sharedMapping{of: m, owner: fresh}); m.shared == nil {
			m.shared = map[fileRange]*sharedMapping{}
		}
		m.shared[fresh.fileRange()] = s
	}
	s.users++
	r := *s.owner
	r.Layout, r.shared = l, s
	return &r, nil
}

func (r *Region) fileRange() fileRange { return fileRange{r.File, r.Offset, r.Size} }

func (s *sharedMapping) release() error {
	s.of.mu.Lock()
	if s.users--; s.users > 0 {
		s.of.mu.Unlock()
		return nil
	}
	delete(s.of.shared, s.owner.fileRange())
	s.of.mu.Unlock()
	return s.owner.Close()
}
