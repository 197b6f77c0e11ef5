// Package mark is the sector at the start of a volume that keeps every sidecar, on any
// host, from serving it. docs/internals/move.md has the format.
//
// A mark names its volume, so a copy of it elsewhere is plain data. It holds no address.
package mark

import (
	"bytes"
	"crypto/sha256"
	"fmt"
)

// Size is the number of bytes that a mark replaces.
const Size = 512

// Mark says why a volume is not to be served. The zero value is no mark.
type Mark string

// The marks.
const (
	Moved      Mark = "moved"      // the disk has gone to another volume
	Unfinished Mark = "unfinished" // an import or a move has begun to fill the volume
)

func (m Mark) text(volume string) []byte {
	return fmt.Appendf(nil, "vhost-blk-rdma mark 1\n%s\n%x\n", string(m), sha256.Sum256([]byte(volume)))
}

// Sector is the mark as a job leaves it on the volume of that name.
func (m Mark) Sector(volume string, job uint64) []byte {
	sector := make([]byte, Size)
	copy(sector, fmt.Appendf(m.text(volume), "%016x\n", job))
	return sector
}

// Find looks at the start of the volume of that name.
func Find(start []byte, volume string) Mark {
	for _, m := range []Mark{Moved, Unfinished} {
		if bytes.HasPrefix(start, m.text(volume)) {
			return m
		}
	}
	return ""
}

// Check returns the volume's mark as an error, if it has one.
func Check(start []byte, volume string) error {
	if m := Find(start, volume); m != "" {
		return m
	}
	return nil
}

func (m Mark) Error() string {
	if m == Moved {
		return "the disk has been moved away from this volume, so its data is out of date; name the volume that it was moved to"
	}
	return "an import or a move to this volume has not finished, so it holds only part of a disk; repeat that command, or name another volume"
}
