package nvme

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// recordVersion rises only when a reader that ignored a new field would do harm.
// Until then fields are added, so that an upgrade can be rolled back.
const recordVersion = 1

// mostRecordBytes is far above what the fences of 64 full queues take.
const mostRecordBytes = 64 << 20

// record is the disk's durable state, which docs/internals/state-file.md describes.
type record struct {
	Version int    `json:"version"`
	Boot    string `json:"boot_id"`
	Run     uint64 `json:"run,string"`
	// Clean says that no write is open but those under the fences.
	Clean     bool          `json:"clean"`
	FenceTime int64         `json:"fence_time_ms"`
	Fences    []storedFence `json:"fences"`
	Volume    storedVolume  `json:"volume,omitzero"`
	Claim     claim         `json:"writer,omitzero"`
	// Cached says that writes may stay in the target's cache until a flush.
	Cached bool       `json:"cached,omitempty"`
	Disk   storedDisk `json:"disk,omitzero"`
	// Controllers has every one that a write may be open on, or none. Only the host
	// that connected them can ask about them.
	Controllers []controllerRef `json:"controllers,omitempty"`
	HostNQN     string          `json:"host_nqn,omitempty"`
	Discovery   DiscoveryRecord `json:"discovery,omitzero"`
}

// storedVolume is the namespace that the disk was last found in.
type storedVolume struct {
	Subsystem   string   `json:"subsystem"`
	NamespaceID uint32   `json:"namespace_id"`
	ID          VolumeID `json:"id,omitempty"`
}

type storedFence struct {
	Offset      uint64          `json:"offset"`
	Length      uint64          `json:"length"`
	Until       int64           `json:"until_uptime_ms"`
	Run         uint64          `json:"crashed_run,string,omitempty"`
	Drain       registrantID    `json:"registrant,string,omitempty"`
	Unconfirmed bool            `json:"unconfirmed,omitempty"`
	Stalled     bool            `json:"stalled,omitempty"`
	Controllers []controllerRef `json:"controllers,omitempty"`
}

func milliseconds(d time.Duration) int64 { return (d + time.Millisecond - 1).Milliseconds() }

// buildRecord needs h.mu.
func (h *Host) buildRecord(fences fenceSet) record {
	r := record{
		Version: recordVersion, Boot: h.boot, Run: h.run, Clean: !h.inUse || h.own.claim.State == claimWaiting,
		FenceTime: milliseconds(h.fenceTime), Fences: []storedFence{}, Volume: h.volume, Claim: h.own.claim,
		Controllers: h.inReach(), HostNQN: h.HostNQN, Disk: h.storedDisk(), Discovery: h.discovery, Cached: h.Writeback || h.cachedBefore,
	}
	now := h.sys.Now()
	suspended := h.sys.Uptime() - now
	for _, f := range fences.standing(now) {
		// A replay that succeeds is acknowledged before its fence's new time is stored.
		r.Fences = append(r.Fences, storedFence{
			f.offset, f.length, milliseconds(max(f.until+suspended, 0)), f.run, f.drain, f.unconfirmed || f.replaying, f.stalled || f.replaying,
			f.watch.controllers(),
		})
	}
	h.recordStale = false
	return r
}

func parseRecord(data []byte) (record, error) {
	var header struct{ Version int }
	if err := json.Unmarshal(data, &header); err != nil || header.Version == 0 {
		return record{}, errors.New("is damaged, or is not a state file")
	}
	if header.Version != recordVersion {
		return record{}, fmt.Errorf("has format version %d, and this build reads version %d", header.Version, recordVersion)
	}
	var s record
	if err := json.Unmarshal(data, &s); err != nil {
		return record{}, fmt.Errorf("is damaged (%w)", err)
	}
	if s.Run == 0 || s.FenceTime < 0 || s.FenceTime > maxFenceTime.Milliseconds() {
		return record{}, errors.New("is damaged (its run or fence time is impossible)")
	}
	if !slices.Contains([]claimState{"", claimWaiting, claimResumed, claimOwned, claimLost}, s.Claim.State) {
		return record{}, fmt.Errorf("is damaged (its writer's state %.32q is unknown)", s.Claim.State)
	}
	for _, f := range s.Fences {
		if f.Length == 0 || f.Length > math.MaxInt64 || f.Offset > math.MaxInt64-f.Length || f.Until < 0 || f.Until > never.Milliseconds() {
			return record{}, fmt.Errorf("is damaged (a fence of %d bytes at %d is impossible)", f.Length, f.Offset)
		}
	}
	return s, nil
}

// inherit returns the fences that the record leaves to a process that starts now.
// They hold even if that process serves another disk, since that may be a mistake
// which the process after it corrects.
func (s record) inherit(boot string, now instant, uptime time.Duration) (fences fenceSet) {
	wait := time.Duration(s.FenceTime) * time.Millisecond
	// Whatever an earlier boot sent, it sent before this one began.
	rebooted, bootedAt := s.Boot != boot, now-uptime
	var shared *watch
	for _, f := range s.Fences {
		if !slices.Equal(shared.controllers(), f.Controllers) {
			shared = newWatch(f.Controllers)
		}
		until := min(time.Duration(f.Until)*time.Millisecond, uptime+maxFenceTime)
		if rebooted {
			until = wait
		}
		fences = append(fences, fence{
			offset: f.Offset, length: f.Length, until: bootedAt + until, promised: bootedAt + until, run: f.Run, drain: f.Drain,
			unconfirmed: f.Unconfirmed || f.Drain != 0, stalled: f.Stalled, watch: shared,
		})
	}
	if !s.Clean {
		crash := wholeDisk(s.Run, now+wait)
		if rebooted {
			crash = wholeDisk(s.Run, bootedAt+wait)
		}
		crash.drain, crash.watch = s.Claim.Key, newWatch(s.Controllers)
		fences = append(fences, crash)
	}
	return fences.standing(now)
}

// load takes over the state file, before any path runs.
func (h *Host) load() error {
	if h.StateFile == "" {
		return nil
	}
	data, err := h.sys.Load(h.StateFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("read the state file: %w; make it readable, or choose another with --state-file", err)
	}
	s, err := parseRecord(data)
	if err != nil {
		return fmt.Errorf("the state file %s %w; run the build that wrote it, or delete it once no process has used the disk for a minute", h.StateFile, err)
	}
	h.fences, h.inherited = s.inherit(h.boot, h.sys.Now(), h.sys.Uptime()), true
	h.volume, h.own.claim = s.Volume, s.Claim
	h.cachedBefore = h.Writeback || s.Cached && !s.Clean
	h.noteRecallable(s)
	if s.HostNQN != h.HostNQN || s.Volume.Subsystem != h.Subsystem {
		for i := range h.fences {
			h.fences[i].watch = nil
		}
	}
	if len(h.fences) > 0 {
		// A reboot may cut these fences short unless the stored time covers them.
		h.fenceTime = time.Duration(s.FenceTime) * time.Millisecond
		message := "taking over the last process's fences"
		if !s.Clean {
			message = "the last process crashed: holding writes until its open requests are known"
		}
		h.Logger.Warn(message, zap.Duration("fence_time", h.fenceTime))
	}
	return nil
}

// save applies a change and stores the result. The caller holds no lock.
func (h *Host) save(change func()) error {
	h.storing.Lock()
	defer h.storing.Unlock()
	h.mu.Lock()
	change()
	s := h.buildRecord(h.fences)
	h.mu.Unlock()
	return h.store(s)
}

// saveClaim stores the record, unless it has the claim already.
func (h *Host) saveClaim() error {
	return h.saveUnless(func(stored record) bool { return reflect.DeepEqual(stored.Claim, h.own.claim) })
}

// saveController tells the next process which volume this is, and what to wait for
// after a crash, before a new controller gets any write.
func (h *Host) saveController() error {
	return h.saveUnless(func(stored record) bool {
		return stored.Volume == h.volume && stored.Disk == h.storedDisk() &&
			stored.FenceTime >= milliseconds(h.fenceTime) && slices.Equal(stored.Controllers, h.inReach())
	})
}

// saveUnless asks under h.mu whether the last record that was stored will do.
func (h *Host) saveUnless(current func(stored record) bool) error {
	h.storing.Lock()
	h.mu.Lock()
	needless := current(h.stored)
	h.mu.Unlock()
	h.storing.Unlock()
	if needless {
		return nil
	}
	return h.save(func() {})
}

// RenameStateFile moves the state file over another, which no process may be using.
func (h *Host) RenameStateFile(path string) error {
	h.storing.Lock()
	defer h.storing.Unlock()
	if err := os.Rename(h.StateFile, path); err != nil {
		return err
	}
	h.StateFile = path
	return h.store(h.stored) // which syncs the folder
}

// store needs h.storing.
func (h *Host) store(s record) error {
	data, err := json.Marshal(s)
	if err == nil && h.StateFile != "" {
		err = h.sys.Store(h.StateFile, append(data, '\n'))
	}
	if err != nil {
		return fmt.Errorf("write the state file: %w; make its folder writable, or choose another with --state-file", err)
	}
	h.stored = s
	return nil
}

// files is the file system half of the real system.
type files struct{}

func (files) Load(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, mostRecordBytes))
}

func (files) Store(path string, data []byte) error {
	// A fixed name, so that crashes leave no litter; made anew, so that a link
	// planted there is not followed.
	draft := path + ".new"
	_ = os.Remove(draft)
	f, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err = errors.Join(err, f.Sync(), f.Close()); err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft)
		return err
	}
	// The new name survives a power loss only once its folder has been synced.
	dir, err := os.Open(filepath.Dir(path))
	if errors.Is(err, fs.ErrPermission) {
		return nil // a folder that we may write and not list
	} else if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
