package nvme

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/dhchap"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// Defaults for [Options].
const (
	DefaultKeepAlive      = 5 * time.Second
	DefaultReconnectDelay = 2 * time.Second
	DefaultIOTimeout      = 30 * time.Second
	DefaultQueueSize      = 128
)

// Limits on [Options].
const (
	maxQueues    = 64
	maxQueueSize = 1024
	maxKeepAlive = 10 * time.Minute
	maxFenceTime = time.Hour
)

// SingleWriter says how other writers are kept off the volume.
type SingleWriter uint8

const (
	// SingleWriterAuto takes a lock on this host, and a reservation where the namespace has those.
	SingleWriterAuto SingleWriter = iota
	// SingleWriterRequire also refuses a namespace that has no reservations.
	SingleWriterRequire
	// SingleWriterOff takes neither, for a volume with a cluster file system.
	SingleWriterOff
)

// FUA says how a write gets past a target's volatile cache.
type FUA uint8

const (
	// FUAAuto is FUATrust for targets that are known to honour FUA, and otherwise FUAFlush.
	FUAAuto FUA = iota
	// FUATrust takes a write with Force Unit Access to be durable.
	FUATrust
	// FUAFlush acknowledges a write only after a flush, which many writes share.
	FUAFlush
)

// SecretSource has the current DH-HMAC-CHAP keys.
type SecretSource interface {
	Read() (host, controller string, err error)
}

// Options says which namespace to open, and how. A zero field takes its default.
type Options struct {
	Subsystem   string // its NQN
	NamespaceID uint32 // 0 for the only one, or the one that the record remembers
	// Volume names the namespace by an identifier instead. Its ID is looked up at each connect.
	Volume VolumeID

	SingleWriter SingleWriter
	// LockDir has this host's volume locks; [DefaultLockDir] by default.
	LockDir string
	// Name tells other processes on this host which disk has the lock, such as by its socket.
	Name string
	// ReadOnly refuses writes, so the volume is not taken.
	ReadOnly bool
	// AcceptMarked is for a program that is about to fill the volume. It can take the volume
	// once even if a move or an import has marked that as not to be served.
	AcceptMarked bool

	// HostNQN and HostID default to nvme-cli's, from /etc/nvme, and else to
	// names made from the machine's ID.
	HostNQN, HostID string
	// The DH-HMAC-CHAP keys, in nvme-cli's format. ControllerSecret makes the
	// target prove itself too.
	HostSecret, ControllerSecret string
	// Secrets, if set, is asked for both again at every connect, so that they can be
	// rotated. While it fails, the last good ones stay in use.
	Secrets SecretSource

	Queues    int // I/O queues on each path, one for each worker; 1 by default
	QueueSize int // entries in each

	KeepAlive      time.Duration
	IOTimeout      time.Duration // for one command
	ReconnectDelay time.Duration // the longest wait between attempts
	LossTimeout    time.Duration // give up on a path that is down this long; never by default
	FailTimeout    time.Duration // fail requests after this long without a path; never by default
	FenceTime      time.Duration // in place of the time that follows from the target's values

	// ConnectLater makes Open return before any path is up. See [Host.Ready].
	ConnectLater bool
	// Writeback trusts the target's volatile cache: only writes that ask to be
	// durable bypass it.
	Writeback bool
	FUA       FUA
	// WaitForSpace holds a write that the target has no space for, instead of failing it.
	WaitForSpace bool
	// RoundRobin takes equal paths in turn, instead of the least busy.
	RoundRobin bool

	// StateFile is the disk's record, which keeps its volume, its claim to that and its
	// fences for the next process. Without it, a restart fences only the requests that
	// are submitted again as replays.
	StateFile string
	// Discovery is kept in that file, until [Host.StoreDiscovery] replaces it.
	Discovery *DiscoveryRecord
	// Memory is told of guest memory: the RDMA client, where there is one.
	Memory block.MemoryUser
	Logger *zap.Logger
}

// settings are Options that have been checked and completed.
type settings struct {
	Options
	hostID      uuid.UUID                     // the machine's
	fixedHostID bool                          // the operator chose it
	persistent  bool                          // a discovery controller is kept alive
	keys        atomic.Pointer[dhchap.Config] // the last good ones
}

// mayReserve tells whether the options ask for a single writer.
func (o *Options) mayReserve() bool { return o.SingleWriter != SingleWriterOff && !o.ReadOnly }

func (o Options) resolve() (*settings, error) {
	o.Queues, o.QueueSize = cmp.Or(o.Queues, 1), cmp.Or(o.QueueSize, DefaultQueueSize)
	o.KeepAlive, o.IOTimeout = cmp.Or(o.KeepAlive, DefaultKeepAlive), cmp.Or(o.IOTimeout, DefaultIOTimeout)
	o.ReconnectDelay = cmp.Or(o.ReconnectDelay, DefaultReconnectDelay)
	if o.Logger == nil {
		o.Logger = zap.NewNop()
	}
	o.LockDir = cmp.Or(o.LockDir, DefaultLockDir)
	s := &settings{Options: o, fixedHostID: strings.TrimSpace(o.HostID) != ""}
	if err := errors.Join(o.checkLimits(), s.parseVolume(), s.nameHost(os.DirFS("/")), s.setKeys(o.HostSecret, o.ControllerSecret)); err != nil {
		return nil, err
	}
	s.HostSecret, s.ControllerSecret = "", ""
	return s, nil
}

// Check reports what Open would refuse in the options themselves.
func (o Options) Check() error {
	o.Logger = nil
	_, err := o.resolve()
	return err
}

func (o Options) checkLimits() error {
	switch {
	case o.Queues < 1 || o.Queues > maxQueues:
		return fmt.Errorf("%d I/O queues: use 1 to %d workers", o.Queues, maxQueues)
	case o.QueueSize < 2 || o.QueueSize > maxQueueSize:
		return fmt.Errorf("a queue size of %d: use 2 to %d", o.QueueSize, maxQueueSize)
	case o.KeepAlive < 100*time.Millisecond || o.KeepAlive > maxKeepAlive:
		return fmt.Errorf("a keep-alive timeout of %v: use 100ms to %v", o.KeepAlive, maxKeepAlive)
	case o.FenceTime < 0 || o.FenceTime > maxFenceTime:
		return fmt.Errorf("a fence time of %v: use at most %v", o.FenceTime, maxFenceTime)
	case o.SingleWriter > SingleWriterOff || o.FUA > FUAFlush:
		return errors.New("SingleWriter or FUA has an unknown value: use one of this package's constants")
	case min(o.IOTimeout, o.ReconnectDelay, o.LossTimeout, o.FailTimeout) < 0:
		return errors.New("a time limit is negative: use a positive one")
	}
	return checkNQN("subsystem", o.Subsystem)
}

func (s *settings) parseVolume() (err error) {
	if s.Volume != "" {
		s.Volume, err = ParseVolumeID(string(s.Volume))
	}
	return err
}

func checkNQN(whose, nqn string) error {
	if nqn == "" || len(nqn) > spec.MaxNQN || strings.ContainsFunc(nqn, func(r rune) bool { return r < ' ' }) {
		return fmt.Errorf("the %s NQN %q is no name: use 1 to %d printable bytes, such as nqn.2026-01.com.example:name", whose, nqn, spec.MaxNQN)
	}
	return nil
}
