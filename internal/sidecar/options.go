package sidecar

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"go.uber.org/zap/zapcore"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/logging"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// MaxDisks is the most disks that a sidecar serves.
const MaxDisks = 64

// Options are the settings of the whole process.
type Options struct {
	Name         string // by default that of the only disk
	SocketDir    string // for its own sockets and for disks that name none
	StateDir     string // for permanent changes
	SettingsFile string // absolute; empty if there is none

	Version  string
	Workers  int
	CPUs     []int // by default, those near the RDMA device
	Poll     time.Duration
	RDMA     rdmaclient.Options
	LogLevel zapcore.Level
	LogStyle logging.Style
	Metrics  string // a TCP address, or empty

	// Disks has the settings file's sections, or else the one disk that the flags describe.
	Disks []DiskSpec
	// ParseDisk completes the settings of another disk with the defaults.
	ParseDisk func(name string, settings control.Settings) DiskSpec
}

// Placeholder stands for the name of a section whose header is wrong.
func Placeholder(where string) string { return "[" + filepath.Base(where) + "]" }

func isPlaceholder(name string) bool { return strings.HasPrefix(name, "[") }

// single tells whether the flags describe one disk, with which the process starts and ends.
func (o *Options) single() bool { return len(o.Disks) == 1 && o.Disks[0].Name == "" }

// Configuration is where the settings come from.
type Configuration interface {
	// Load reads them afresh. It may hang on a file.
	Load() (Options, error)
}

// DiskSpec is the settings of one disk.
type DiskSpec struct {
	Name string // empty for the disk that a sidecar's flags describe
	// Err says why its settings are wrong. Then only Name, Settings and the socket's path count.
	Err error

	Socket SocketSpec
	// Its storage is a file, one null: URL, or paths to one volume.
	File    string
	Targets []nvmeof.URL
	Fabric  FabricSpec

	ReadOnly      bool
	Serial        string
	Direct        bool   // for File
	BlockSize     uint32 // to show the guest; 0 for the storage's own
	StopTimeout   time.Duration
	NoMemorySlots bool
	Limits        throttle.Limits

	Settings control.Settings // its own, as they were written
	// Values has every setting as text, by its flag's name. A reload compares them.
	Values map[string]string

	asWritten *DiskSpec // set if the settings name a volume that the disk has left, and this names the new one
	filling   bool      // it is a move's destination, or a source in doubt, so it may have a mark
}

// onFabric tells paths to a target from a null disk, and from no URL at all.
func onFabric(urls []nvmeof.URL) bool {
	return len(urls) > 1 || len(urls) == 1 && urls[0].Transport != nvmeof.Null
}

// target is the first URL, or the file.
func (spec *DiskSpec) target() string {
	switch {
	case spec.Err != nil:
		return ""
	case spec.File == "":
		return spec.Targets[0].String()
	}
	path, _ := filepath.Abs(spec.File)
	return path
}

// shared tells whether other writers are let in.
func (spec *DiskSpec) shared() bool { return spec.Fabric.NVMe.SingleWriter == nvme.SingleWriterOff }

// volume tells storage apart, by whatever paths it is reached.
func (spec *DiskSpec) volume() string {
	var o nvme.Options
	if !onFabric(spec.Targets) || nvmeof.OneDisk(spec.Targets, &o) != nil {
		return spec.target()
	}
	return fmt.Sprint(o.Subsystem, "/", o.NamespaceID, "/", o.Volume)
}

// sameStorage tells whether two disks name one volume, at the same addresses.
func sameStorage(a, b *DiskSpec) bool {
	return a.volume() == b.volume() && pathsText(a.Targets) == pathsText(b.Targets)
}

// stateFile is empty for a disk that has none.
func (spec *DiskSpec) stateFile() string {
	if spec.Err != nil || !onFabric(spec.Targets) {
		return ""
	}
	return spec.statePath()
}

// statePath is where the state file would be, on any storage.
func (spec *DiskSpec) statePath() string {
	switch f := &spec.Fabric; {
	case f.NVMe.StateFile != "":
		return f.NVMe.StateFile
	case spec.Socket.Path == "":
		return ""
	case f.StateDir != "":
		return filepath.Join(f.StateDir, control.Name(spec.Socket.Path)+stateSuffix)
	}
	return spec.Socket.Path + stateSuffix
}

// conflict refuses two disks with one socket or one state file, since a VM could get the
// wrong volume, or a volume the wrong fences.
func conflict(a, b *DiskSpec) error {
	names := cmp.Or(a.Name, control.Name(a.Socket.Path)) + " and " + b.Name
	switch {
	case samePath(a.Socket.Path, b.Socket.Path):
		return control.CodeConflict.Errorf("the disks %s have the same socket, %s; give each its own socket-path", names, b.Socket.Path)
	case samePath(a.stateFile(), b.stateFile()):
		return control.CodeConflict.Errorf("the disks %s have the same state file, %s; give each its own state-file", names, b.stateFile())
	}
	return nil
}
