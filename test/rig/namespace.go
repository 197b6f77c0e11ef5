package rig

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"github.com/google/uuid"
)

// NamespaceOptions describe a namespace. Zero means the default.
type NamespaceOptions struct {
	Size      int64 // 64 MiB.
	BlockSize int   // 512, or 4096.
	Null      bool  // Stores nothing: a null_blk device.
	Zoned     bool  // A zoned null_blk device.
	ANAGroup  int   // 1.

	NoReservations bool // As on Linux before 6.13.
	Stallable      bool // Gives the store a StallingDisk.
	Fillable       bool // Gives it one that can also run out of space.
}

// Namespace is a disk of a subsystem.
type Namespace struct {
	*Store
	ID   int
	UUID string // Takes effect at Rebuild.

	s            *Subsystem
	dir          string
	group        int
	reservations bool
}

// AddNamespace adds a namespace under the next ID, from 1.
func (s *Subsystem) AddNamespace(o NamespaceOptions) *Namespace {
	s.t.Helper()
	n := &Namespace{
		Store: &Store{t: s.t}, ID: len(s.namespaces) + 1, UUID: uuid.NewString(),
		s: s, group: cmp.Or(o.ANAGroup, 1), reservations: !o.NoReservations,
	}
	n.dir = filepath.Join(s.dir, "namespaces", strconv.Itoa(n.ID))
	s.namespaces = append(s.namespaces, n)
	n.open(filepath.Join(s.storeDir, fmt.Sprint("namespace", n.ID)), o)
	for _, p := range s.ports {
		p.addGroup(n.group)
	}
	n.create()
	return n
}

func (n *Namespace) create() {
	n.s.t.Helper()
	makeNode(n.s.t, n.dir, map[string]any{
		"device_path": n.device, "device_uuid": n.UUID, "device_nguid": n.UUID, "ana_grpid": n.group,
		"buffered_io": n.device == n.File, "resv_enable": n.reservations,
	})
	n.Enable()
}

// Enable makes the namespace visible to hosts.
func (n *Namespace) Enable() {
	n.s.t.Helper()
	writeAttribute(n.s.t, n.dir+"/enable", 1)
}

// Disable makes the namespace vanish.
func (n *Namespace) Disable() {
	n.s.t.Helper()
	writeAttribute(n.s.t, n.dir+"/enable", 0)
}

// Resize changes the size and tells the hosts.
func (n *Namespace) Resize(size int64) {
	t := n.s.t
	t.Helper()
	must(t, os.Truncate(n.File, size))
	if n.device != n.File {
		Run(t, "losetup", "--set-capacity", n.device)
	}
	writeAttribute(t, n.dir+"/revalidate_size", 1)
}
