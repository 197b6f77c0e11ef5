package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/google/uuid"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/bitmap"
)

const (
	// Max is the most checkpoints that a disk has.
	Max          = 32
	maxNameBytes = 64
	suffix       = ".map"
)

// CheckName refuses a name that an NBD client could not ask for.
func CheckName(name string) error {
	odd := func(r rune) bool { return !unicode.IsGraphic(r) || unicode.IsSpace(r) || r == unicode.ReplacementChar }
	if name == "" || len(name) > maxNameBytes || strings.ContainsFunc(name, odd) {
		return fmt.Errorf("%.80q is no name for a checkpoint; use 1 to %d bytes with no space, such as nightly-2026-03-01", name, maxNameBytes)
	}
	return nil
}

// Set is the checkpoints of one disk. Its methods are safe for concurrent use.
type Set struct {
	dir  string // empty for a disk that can have none
	run  uint64
	boot uuid.UUID
	log  *zap.Logger

	mu      sync.Mutex
	all     []*Checkpoint // oldest first
	removed []*Checkpoint // and perhaps still in a layer
	onFile  bool          // the disk is a local file, and has its lock
	renewal *time.Timer
}

// Load opens the checkpoints in a folder, which need not exist, for the process with that run.
func Load(dir string, run uint64, log *zap.Logger) *Set {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	s := &Set{dir: dir, run: run, log: log}
	s.boot, _ = uuid.Parse(strings.TrimSpace(string(boot)))
	if s.checkFolder() != nil {
		return s
	}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		escaped, isMap := strings.CutSuffix(entry.Name(), suffix)
		if name, err := url.PathUnescape(escaped); isMap && err == nil {
			s.all = append(s.all, open(name, filepath.Join(dir, entry.Name())))
		}
	}
	slices.SortFunc(s.all, func(a, b *Checkpoint) int { return cmp.Compare(a.header.sequence, b.header.sequence) })
	for _, c := range slices.Clone(s.all) {
		if c.header.pending.Load() != 0 {
			_ = s.remove(c) // its backup has died with the last process
		} else if c.header.boot != s.boot {
			s.setBroken(c, HostRestarted)
		}
	}
	return s
}

// checkFolder takes only a folder of this user's, since its parent may be open to others.
func (s *Set) checkFolder() error {
	var st unix.Stat_t
	if err := unix.Lstat(s.dir, &st); err != nil {
		return err
	}
	if st.Mode&unix.S_IFMT != unix.S_IFDIR || int(st.Uid) != os.Geteuid() || st.Mode&0o022 != 0 {
		return fmt.Errorf("%s is not a folder that only this user can write", s.dir)
	}
	return nil
}

func (s *Set) find(name string) *Checkpoint {
	if i := slices.IndexFunc(s.all, func(c *Checkpoint) bool { return c.Name == name }); i >= 0 {
		return s.all[i]
	}
	return nil
}

// Create adds a checkpoint, which counts from when a new [Set.Layer] is in place and
// outlives this process only after Keep. It replaces a broken one of that name.
func (s *Set) Create(name string, size uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.find(name)
	if i := slices.IndexFunc(s.all, func(c *Checkpoint) bool { return c.Broken() != Intact }); old == nil && len(s.all) >= Max && i >= 0 {
		old = s.all[i]
	}
	switch {
	case s.dir == "":
		return errors.New("the disk's socket has no path, so it has no folder for checkpoints; serve it with --socket-path")
	case old == nil && len(s.all) >= Max:
		return fmt.Errorf("the disk has %d checkpoints, which is the most; remove an old one with 'vhost-blk-rdma checkpoint remove'", Max)
	case old == nil:
	case old.Broken() == Intact:
		return fmt.Errorf("the checkpoint %s exists; choose another name, or remove that one with 'vhost-blk-rdma checkpoint remove'", name)
	default:
		if err := s.remove(old); err != nil {
			return err
		}
	}
	if err := s.create(name, size); err != nil {
		return fmt.Errorf("make the checkpoint %s: %w; give the socket's folder room, and this user access", name, err)
	}
	return nil
}

func (s *Set) create(name string, size uint64) error {
	if err := os.Mkdir(s.dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := s.checkFolder(); err != nil {
		return err
	}
	var sequence uint64
	for _, c := range s.all {
		c.touch(func() { sequence = max(sequence, c.header.sequence+1) })
	}
	c, err := create(name, filepath.Join(s.dir, url.PathEscape(name)+suffix), size, func(h *header) {
		h.sequence, h.boot = sequence, s.boot
		h.run.Store(s.run)
	})
	if err == nil {
		s.all = append(s.all, c)
		s.renewLease()
	}
	return err
}

// Keep says that a checkpoint's backup has ended well.
func (s *Set) Keep(name string) {
	s.each(func(c *Checkpoint) {
		if c.Name == name {
			c.header.pending.Store(0)
		}
	})
}

// Remove does nothing if there is no such checkpoint.
func (s *Set) Remove(name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.find(name); c != nil {
		return s.remove(c)
	}
	return nil
}

func (s *Set) remove(c *Checkpoint) error {
	if err := os.Remove(c.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	s.all = slices.DeleteFunc(s.all, func(other *Checkpoint) bool { return other == c })
	if s.removed = append(s.removed, c); len(s.all) == 0 {
		_ = os.Remove(s.dir)
	}
	return nil
}

// Changes returns a copy of a checkpoint's map, for a disk of the present size. It is
// complete if no write is open.
func (s *Set) Changes(name string, size uint64) (changed bitmap.Map, err error) {
	const cure = "take a full backup, without --since"
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.find(name)
	if c == nil {
		return changed, fmt.Errorf("there is no checkpoint %s: it was removed, its backup failed, or it was left behind by a migration or a restart of the host; %s", name, cure)
	}
	if c.touch(func() { changed = c.changed.Resized(size) }); c.Broken() != Intact {
		return changed, fmt.Errorf("the checkpoint %s is broken, because %v; %s", name, c.Broken(), cure)
	}
	return changed, nil
}

// each runs f on the mapping of every checkpoint.
func (s *Set) each(f func(*Checkpoint)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.all {
		c.touch(func() { f(c) })
	}
}

func (s *Set) setBroken(c *Checkpoint, why Reason) {
	if c.setBroken(why) {
		s.log.Warn("a checkpoint is broken, so the next backup must be a full one", zap.String("checkpoint", c.Name), zap.Stringer("because", why))
	}
}

// Break marks every checkpoint.
func (s *Set) Break(why Reason) { s.each(func(c *Checkpoint) { s.setBroken(c, why) }) }

// Attach breaks the checkpoints unless the VM's inflight area shows that the last process
// to serve it kept them.
func (s *Set) Attach(vm block.Client) {
	s.each(func(c *Checkpoint) {
		h := c.header
		if !vm.Resumed || vm.Run == 0 || vm.Run != h.run.Load() && vm.Run != h.lastRun.Load() {
			s.setBroken(c, OtherClient)
		}
		h.lastRun.Store(vm.Run)
		h.run.Store(s.run)
	})
}

// Status describes a checkpoint.
type Status struct {
	Name    string
	Created time.Time
	Changed uint64 // bytes
	Pending bool   // its backup has not ended
	Waiting bool   // for its VM, which will show whether it is intact
	Broken  Reason
}

// List describes the checkpoints, oldest first.
func (s *Set) List() (list []Status) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.all {
		status := Status{Name: c.Name}
		c.touch(func() {
			h := c.header
			status.Created, status.Pending, status.Waiting = time.Unix(h.created, 0), h.pending.Load() != 0, h.run.Load() != s.run
			if c.Broken() == Intact {
				status.Changed = c.changed.Count()
			}
		})
		status.Broken = c.Broken()
		list = append(list, status)
	}
	return list
}

// Free unmaps the checkpoints that were removed, but for those of the layer that is in use.
func (s *Set) Free(inUse *Layer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removed = slices.DeleteFunc(s.removed, func(c *Checkpoint) bool {
		if inUse != nil && slices.Contains(inUse.maps, c) {
			return false
		}
		c.unmap()
		return true
	})
}

// Close leaves the files for the next process. No layer may be in use.
func (s *Set) Close() {
	s.mu.Lock()
	s.all, s.removed = nil, append(s.removed, s.all...)
	s.mu.Unlock()
	s.Free(nil)
}
