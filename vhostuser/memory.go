package vhostuser

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

// remapTime is how long after REM_MEM_REG a request into unknown memory waits
// before it fails. QEMU resizes a region by removing it and adding it again, while
// the guest runs.
const remapTime = 2 * time.Second

// offered is a region as the front end sends it.
type offered struct {
	fd int
	guestmem.Layout
}

func (s *session) setMemTable(m *message) error {
	var h memoryHeader
	if err := m.decode(&h); err != nil {
		return err
	}
	if uint64(h.Count) != uint64(len(m.fds)) {
		return fmt.Errorf("it has %d regions and %d descriptors", h.Count, len(m.fds))
	}
	table := make([]offered, len(m.fds))
	for i, fd := range m.fds {
		var r memoryRegion
		if err := m.decode(&r); err != nil {
			return err
		}
		table[i] = offered{fd, r.layout()}
	}
	return s.changeMemory(nil, table)
}

func (s *session) addMemReg(m *message) error {
	var r singleRegion
	if err := m.decode(&r); err != nil {
		return err
	}
	fd, err := m.fd()
	if err != nil {
		return err
	}
	if len(s.mem.Regions()) == virtq.MaxRegions {
		return fmt.Errorf("all %d memory slots are in use", virtq.MaxRegions)
	}
	return s.changeMemory(s.mem.Regions(), []offered{{fd, r.Region.layout()}})
}

func (s *session) remMemReg(m *message) error {
	var r singleRegion
	if err := m.decode(&r); err != nil {
		return err
	}
	// QEMU sends no offset here.
	rest := slices.DeleteFunc(slices.Clone(s.mem.Regions()), func(have *guestmem.Region) bool {
		return have.Guest == r.Region.Guest && have.Frontend == r.Region.Frontend && have.Size == r.Region.Size
	})
	if len(rest) == len(s.mem.Regions()) {
		return fmt.Errorf("there is no region of %d bytes at %#x", r.Region.Size, r.Region.Guest)
	}
	s.remapPending = time.After(remapTime)
	return s.changeMemory(rest, nil)
}

// changeMemory moves to a map of the kept and the offered regions. After an error
// the old map stands.
func (s *session) changeMemory(keep []*guestmem.Region, offers []offered) error {
	next, fresh, err := s.mapRegions(keep, offers)
	if err == nil {
		err = s.addRegions(fresh)
	}
	if err != nil {
		for _, r := range fresh {
			_ = r.Close()
		}
		return err
	}

	gone := slices.DeleteFunc(slices.Clone(s.mem.Regions()), func(r *guestmem.Region) bool { return next.Find(r.Guest) == r })
	if len(gone) > 0 {
		s.onRingSets(func(set *ringSet) { set.haltAll(haltMemory) })
		s.drain(time.Now().Add(s.server.options.StopTimeout), func(sl *slot) bool {
			return slices.ContainsFunc(gone, func(r *guestmem.Region) bool { return sl.Uses(r) || sl.ring.vq.Uses(r) })
		})
	}
	s.mem = next
	s.installMemory()
	s.releaseRegions(gone)
	s.inflight.saveMemory(next)
	return s.startRings()
}

// mapRegions builds the new map. Each start sends the same table with fresh
// descriptors, so it maps only the regions that we do not have.
func (s *session) mapRegions(keep []*guestmem.Region, offers []offered) (next *guestmem.Map, fresh []*guestmem.Region, err error) {
	regions := slices.Clone(keep)
	for _, o := range offers {
		r := s.mem.Find(o.Guest)
		if r == nil || r.Layout != o.Layout || r.File != fileID(o.fd) {
			if r, err = s.server.options.Group.mappings.NewRegion(o.fd, o.Layout); err != nil {
				return nil, fresh, err
			}
			fresh = append(fresh, r)
		}
		if !slices.Contains(regions, r) {
			regions = append(regions, r)
		}
	}
	next, err = guestmem.NewMap(regions)
	return next, fresh, err
}

func fileID(fd int) guestmem.FileID {
	var st unix.Stat_t
	_ = unix.Fstat(fd, &st)
	return guestmem.FileID{Device: st.Dev, Inode: st.Ino}
}

// addRegions shows the device all of the regions, or none.
func (s *session) addRegions(regions []*guestmem.Region) error {
	user, ok := s.server.dev.(block.MemoryUser)
	if !ok {
		return nil
	}
	for i, r := range regions {
		if err := user.AddMemory(r); err != nil {
			for _, added := range regions[:i] {
				user.RemoveMemory(added)
			}
			return err
		}
	}
	return nil
}

func (s *session) releaseRegions(regions []*guestmem.Region) {
	for _, r := range regions {
		if user, ok := s.server.dev.(block.MemoryUser); ok {
			user.RemoveMemory(r)
		}
		_ = r.Close()
	}
}

// installMemory moves the rings to the current map, and lets them go on.
func (s *session) installMemory() {
	mem, remapPending := s.mem, s.remapPending != nil
	s.onRingSets(func(set *ringSet) { set.remap(mem, remapPending) })
}

func (s *session) setLogBase(m *message) error {
	var r logRange
	if err := m.decode(&r); err != nil {
		return err
	}
	var next *guestmem.DirtyLog
	if r.Size != 0 {
		fd, err := m.fd()
		if err != nil {
			return err
		}
		if next, err = guestmem.NewDirtyLog(fd, r.Offset, r.Size); err != nil {
			return err
		}
	}
	old := s.dirty
	s.dirty = next
	s.installLog()
	s.markAllDirty()
	if old != nil {
		_ = old.Close()
	}
	return m.answer(r)
}

// activeLog is the dirty log while the front end wants it kept, or nil.
func (s *session) activeLog() *guestmem.DirtyLog {
	if s.features&featureLogAll == 0 {
		return nil
	}
	return s.dirty
}

// markAllDirty is for a connection that starts in the middle of a migration, as
// soon as it has a log. QEMU dropped the last one unread, so all memory has to go
// again.
func (s *session) markAllDirty() {
	log := s.activeLog()
	if log == nil || !s.logLost {
		return
	}
	s.logLost = false
	_ = guestmem.Guard(func() {
		for _, r := range s.mem.Regions() {
			log.Mark(r.Guest, r.Size)
		}
	})
}

// installLog takes effect for every request that completes from now on, whenever
// it began.
func (s *session) installLog() {
	log := s.activeLog()
	s.onRingSets(func(set *ringSet) {
		set.dirty = log
		for _, r := range set.rings {
			r.setLog(log)
		}
	})
}
