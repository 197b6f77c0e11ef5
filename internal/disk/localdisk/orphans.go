package localdisk

import (
	"context"
	"math/rand/v2"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// The requests of io_uring outlive their process, and the next must not overtake them. They
// keep the open file that they were made on, and with that its locks. So each disk locks a
// byte of its own on that, and another on a second open file, which ends with the process.
const (
	diskIDs     = 1 << 40
	mayHaveIO   = 1 * diskIDs
	processRuns = 2 * diskIDs
)

// showLife takes both locks. A disk that cannot must not use io_uring.
func (d *disk) showLife() (shown bool) {
	life, err := os.Open(d.file.Name())
	if err != nil {
		return false
	}
	id := rand.Int64N(diskIDs)
	lock := func(file *os.File, at int64) bool {
		return unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK, Start: at + id, Len: 1}) == nil
	}
	d.life = life
	return lock(life, processRuns) && lock(d.file, mayHaveIO)
}

// findLock returns some byte of a range on which another open file has a lock of one byte.
func (d *disk) findLock(from, to int64) (at int64, found bool) {
	probe := unix.Flock_t{Type: unix.F_WRLCK, Start: from, Len: to - from}
	found = from < to && d.lockCall(unix.F_OFD_GETLK, &probe) == nil && probe.Type != unix.F_UNLCK && probe.Len == 1
	return probe.Start, found
}

// hasOrphan looks at the disks with an ID in a range.
func (d *disk) hasOrphan(from, to int64) bool {
	at, found := d.findLock(mayHaveIO+from, mayHaveIO+to)
	if !found {
		return false
	}
	id := at - mayHaveIO
	_, runs := d.findLock(processRuns+id, processRuns+id+1)
	return !runs || d.hasOrphan(from, id) || d.hasOrphan(id+1, to)
}

// AwaitOrphans returns when no process that has ended has a request left on the file.
func (d *disk) AwaitOrphans(ctx context.Context) error {
	for logged := false; d.hasOrphan(0, diskIDs); logged = true {
		if !logged {
			d.log.Warn("waiting for the last process's requests to end; if this lasts, the storage behind the file hangs")
		}
		select {
		case <-time.After(2 * time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
