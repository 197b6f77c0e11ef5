package nvme

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// DefaultLockDir is where volume locks live unless [Options.LockDir] says otherwise.
// Every user can write there, and services with a private /tmp still share it.
const DefaultLockDir = "/dev/shm"

// A lock file has two notes, each in a fixed place. It is never removed, because a
// paused VM learns from it that another has run.
const (
	writerNote = iota // the last process that had the volume
	waiterNote        // one that wants it

	noteBytes = 1024
)

// lockNote names a process to the others on its host.
type lockNote struct {
	Process processID `json:"process"`
	PID     int       `json:"pid"`
	Name    string    `json:"name"`
	// Running is still set if the process ended without handing the volume over.
	Running   bool  `json:"running"`
	FenceTime int64 `json:"fence_time_ms"`
	// LockOnly says that no reservation tells the next holder about this one.
	LockOnly bool `json:"lock_only,omitempty"`
	// Answers rises while the VM runs and another waits.
	Answers uint32 `json:"answers,omitempty"`
	// Granted is set by "volume take", and Released by "volume release".
	Granted  bool `json:"granted,omitempty"`
	Released bool `json:"released,omitempty"`
}

func (n lockNote) String() string {
	if n.Name == "" {
		return fmt.Sprintf("process %d on this host", n.PID)
	}
	return fmt.Sprintf("process %d on this host (%q)", n.PID, n.Name)
}

// lockPath names the lock of a volume.
func (s *settings) lockPath(ns namespace) string {
	sum := sha256.Sum256([]byte(s.Subsystem + "\n" + ns.name + "\n" + ns.onlyAt))
	return filepath.Join(s.LockDir, fmt.Sprintf("vhost-blk-rdma-%x.lock", sum[:16]))
}

func (h *Host) lockPath() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.settings.lockPath(*h.ns)
}

// hostLock is a volume's lock on this host.
type hostLock struct {
	file lockFile // nil until the first take
	held bool
	used bool // the VM has had the volume under it

	answers uint32
	// lastRead is the writer's note at the last look, which was for attachment readFor.
	lastRead lockNote
	readFor  uint64

	// abandoned is the note of a process that ended without handing over.
	abandoned   lockNote
	abandonedAt instant
}

// take does not wait. A holder calls it again now and then, in case the file was deleted.
func (l *hostLock) take(sys system, path string) (held bool, err error) {
	if l.file == nil || l.file.Deleted() {
		file, err := sys.OpenLock(path)
		if err != nil && l.held {
			return true, nil // no newcomer can open it either
		} else if err != nil {
			return false, explainLock(err)
		}
		l.close()
		l.file = file
	}
	if !l.held {
		l.held, err = l.file.TryLock()
	}
	return l.held, explainLock(err)
}

func explainLock(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("lock the volume on this host: %w; name a folder that every sidecar here can write with --lock-dir", err)
}

func (l *hostLock) release() {
	l.file.Unlock()
	l.held, l.used = false, false
}

func (l *hostLock) close() {
	if l.file != nil {
		_ = l.file.Close()
	}
	l.file, l.held = nil, false
}

// read returns the zero note for a blank or damaged one.
func (l *hostLock) read(which int64) (note lockNote) {
	data := make([]byte, noteBytes)
	n, _ := l.file.ReadAt(data, which*noteBytes)
	if json.Unmarshal(bytes.Trim(data[:n], "\x00"), &note) != nil {
		return lockNote{}
	}
	return note
}

func (l *hostLock) write(which int64, note lockNote) error {
	data, _ := json.Marshal(note)
	if len(data) >= noteBytes {
		note.Name = ""
		data, _ = json.Marshal(note)
	}
	_, err := l.file.WriteAt(fmt.Appendf(data, "%*s", noteBytes-len(data), "\n"), which*noteBytes)
	return explainLock(err)
}

// lockFile is a file with an advisory lock, which ends with its process.
type lockFile interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	TryLock() (bool, error)
	Unlock()
	Deleted() bool
}

type flockFile struct{ *os.File }

func (files) CheckLockDir(dir string) error {
	if err := cmp.Or(os.MkdirAll(dir, 0o755), unix.Access(dir, unix.W_OK|unix.X_OK)); err != nil {
		return fmt.Errorf("%s: %w", dir, err)
	}
	return nil
}

func (sys files) OpenLock(path string) (lockFile, error) {
	file, err := sys.openLock(path)
	if err != nil {
		return nil, err
	}
	return file, nil
}

func (files) openLock(path string) (flockFile, error) {
	// Linux refuses O_CREAT on another user's file in a sticky folder, so that comes second.
	const flags = os.O_RDWR | unix.O_NOFOLLOW | unix.O_NONBLOCK
	f, err := os.OpenFile(path, flags, 0)
	if errors.Is(err, fs.ErrNotExist) {
		_ = os.MkdirAll(filepath.Dir(path), 0o755)
		if f, err = os.OpenFile(path, flags|os.O_CREATE|os.O_EXCL, 0o666); err == nil {
			_ = f.Chmod(0o666) // sidecars run as different users
		} else if errors.Is(err, fs.ErrExist) {
			f, err = os.OpenFile(path, flags, 0)
		}
	}
	if err != nil {
		return flockFile{}, err
	}
	var st unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &st); err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || st.Nlink > 1 {
		_ = f.Close()
		return flockFile{}, fmt.Errorf("%s is not a plain file with one name", path)
	}
	return flockFile{f}, nil
}

func (f flockFile) TryLock() (bool, error) {
	err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return false, nil
	}
	return err == nil, err
}

func (f flockFile) Unlock() { _ = unix.Flock(int(f.Fd()), unix.LOCK_UN) }

func (f flockFile) Deleted() bool {
	open, _ := f.Stat()
	named, _ := os.Lstat(f.Name())
	return !os.SameFile(open, named)
}
