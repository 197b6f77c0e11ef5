// Package mark is the sector at the start of a volume that keeps every sidecar, on any
// host, from serving it. docs/internals/move.md has the format.
//
// A mark names its volume, so a copy of it elsewhere is plain data. It holds no address.
package mark

import (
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

const firstLine = "vhost-blk-rdma mark 1"

// Names are a volume's identifier and its place. Either can change, so one is enough.
type Names = [2]string

func hash(name string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(name))) }

// Sector is the mark as a job leaves it on a volume.
func (m Mark) Sector(volume Names, job uint64) []byte {
	sector := make([]byte, Size)
	copy(sector, fmt.Sprintf("%s\n%s\n%s %s\n%016x\n", firstLine, string(m), hash(volume[0]), hash(volume[1]), job))
	return sector
}

// Find looks at the start of a volume.
func Find(start []byte, volume Names) (m Mark, job uint64) {
	var hashes Names
	_, err := fmt.Sscanf(string(start[:min(len(start), Size)]), firstLine+"\n%s\n%s %s\n%x\n", &m, &hashes[0], &hashes[1], &job)
	if err != nil || m != Moved && m != Unfinished || hashes[0] != hash(volume[0]) && hashes[1] != hash(volume[1]) {
		return "", 0
	}
	return m, job
}

// Check returns the volume's mark as an error, if it has one.
func Check(start []byte, volume Names) error {
	if m, _ := Find(start, volume); m != "" {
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
