package vhostuser

import (
	"encoding/json"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// peerFile is the path of [Options.PeerFile], or empty. The file feeds only the
// health report, so it is never synced, and one that makes no sense is ignored. Its
// folder may be one that others can write, such as /tmp.
type peerFile string

// peerRecord is the file's content, a stored format.
type peerRecord struct {
	process
	Running bool `json:"running"` // its rings were started
}

const maxPeerRecord = 4096

func (f peerFile) load() (r peerRecord, ok bool) {
	file, err := os.OpenFile(string(f), os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return r, false
	}
	defer file.Close()
	var stat unix.Stat_t
	if unix.Fstat(int(file.Fd()), &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG || int(stat.Uid) != os.Geteuid() {
		return r, false
	}
	err = json.NewDecoder(io.LimitReader(file, maxPeerRecord)).Decode(&r)
	return r, err == nil
}

func (f peerFile) store(r peerRecord) error {
	if f == "" {
		return nil
	}
	draft := string(f) + ".new"
	_ = os.Remove(draft)
	file, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err = errors.Join(json.NewEncoder(file).Encode(r), file.Close()); err == nil {
		err = os.Rename(draft, string(f))
	}
	if err != nil {
		_ = os.Remove(draft)
	}
	return err
}

func (f peerFile) names(vm process) bool {
	r, ok := f.load()
	return ok && r.process == vm
}

// PeerLives tells whether the file of [Options.PeerFile] names a process that still runs.
// That VM is attached, or waits for the next server.
func PeerLives(path string) bool {
	r, ok := peerFile(path).load()
	return ok && r.alive()
}

func (f peerFile) remove() { _ = unix.Unlink(string(f)) }
