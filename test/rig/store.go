package rig

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// Store is the disk behind a namespace. Its methods reach it past the target.
type Store struct {
	File     string        // In memory; empty for a null namespace.
	Stalling *StallingDisk // Set by NamespaceOptions.Stallable.

	t      testing.TB
	device string // What the target opens.
	undo   []func()
}

// open makes the disk. The kernel's target gives a file 4096-byte blocks, so
// other sizes take a loop device.
func (s *Store) open(file string, o NamespaceOptions) {
	s.t.Helper()
	o.Size, o.BlockSize = cmp.Or(o.Size, 64<<20), cmp.Or(o.BlockSize, 512)
	o.Stallable = o.Stallable || o.Fillable
	if o.Null || o.Zoned {
		s.openNullDevice(o)
		return
	}
	s.File, s.device = file, file
	must(s.t, os.WriteFile(file, nil, 0o644))
	must(s.t, os.Truncate(file, o.Size))
	if o.BlockSize != 4096 || o.Stallable {
		loop := strings.TrimSpace(Run(s.t, "losetup", "--find", "--show", "--sector-size", strconv.Itoa(o.BlockSize), file))
		s.device, s.undo = loop, append(s.undo, func() { Run(s.t, "losetup", "--detach", loop) })
	}
	if o.Stallable {
		s.Stalling = newStallingDisk(s.t, s.device, o.Size, o.Fillable)
		s.device, s.undo = s.Stalling.device, append(s.undo, s.Stalling.remove)
	}
}

func (s *Store) openNullDevice(o NamespaceOptions) {
	s.t.Helper()
	const root = "/sys/kernel/config/nullb"
	if !exists(root) {
		Run(s.t, "modprobe", "null_blk")
	}
	name := fmt.Sprint("rig", nextID())
	dir := filepath.Join(root, name)
	makeNode(s.t, dir, map[string]any{"size": o.Size >> 20, "blocksize": o.BlockSize, "irqmode": 0, "zoned": o.Zoned, "zone_size": 4})
	s.device, s.undo = "/dev/"+name, append(s.undo, func() { removeNodes(s.t, dir) })
	writeAttribute(s.t, dir+"/power", 1)
}

// endStalls must precede a target's end, which waits for its disk.
func (s *Store) endStalls() {
	if s.Stalling != nil {
		s.Stalling.Resume()
		s.Stalling.Release()
	}
}

func (s *Store) close() {
	for _, undo := range slices.Backward(s.undo) {
		undo()
	}
}

// ReadAt reads the store.
func (s *Store) ReadAt(b []byte, offset int64) (int, error) {
	f, err := os.Open(s.File)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	return f.ReadAt(b, offset)
}

// Read returns a part of the store.
func (s *Store) Read(offset, length int64) []byte {
	s.t.Helper()
	b := make([]byte, length)
	_, err := s.ReadAt(b, offset)
	must(s.t, err)
	return b
}

// Write changes the store.
func (s *Store) Write(offset int64, data []byte) {
	s.t.Helper()
	f, err := os.OpenFile(s.File, os.O_WRONLY, 0)
	must(s.t, err)
	defer f.Close()
	_, err = f.WriteAt(data, offset)
	must(s.t, err)
}
