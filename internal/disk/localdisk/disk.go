package localdisk

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/mark"
)

// sizeInterval is how often the size is looked at. inotify would report every
// write of our own, and nothing of block devices or of other hosts.
const sizeInterval = time.Second

// disk is a raw file or block device.
type disk struct {
	file     *os.File
	fd       int
	isDevice bool
	info     block.Info // but for Size
	names    mark.Names
	log      *zap.Logger

	acceptMarked bool

	alignment      alignment
	usualBlockSize uint32   // were it not for O_DIRECT
	local          bool     // see isLocal
	ring           bool     // its queues try io_uring
	life           *os.File // see showLife
	threads        int      // the most for each queue
	shared         bool
	lockWait       time.Duration
	claim          int // holds a block device exclusively, or is -1

	size    atomic.Uint64 // as the guest is told
	sizing  sync.Mutex
	shrunk  bool // and that has been logged
	resized chan struct{}
	closed  chan struct{}
	watcher sync.WaitGroup

	length     func() (uint64, error) // is measure, unless a test replaces it
	writing    sync.RWMutex           // shared by the open writes; a read takes it to wait for them
	openWrites atomic.Int32
	truncated  atomic.Bool // during a write; stands for good

	dirty    atomic.Bool // changed since Start
	noFastIO atomic.Bool // the file system lacks RWF_NOWAIT

	fdatasync func(fd int) error
	syncer    Syncer
}

func (d *disk) Info() block.Info {
	info := d.info
	info.Size = d.size.Load()
	return info
}

// UsualBlockSize is what the guest should see. O_DIRECT may have made the disk's own larger.
func (d *disk) UsualBlockSize() uint32 { return d.usualBlockSize }

func (d *disk) Resized() <-chan struct{} { return d.resized }

// Start takes the lock, and waits briefly for whoever holds it: a sidecar that
// is exiting, or the source of a migration.
func (d *disk) Start() error {
	if err := d.lock(); err != nil {
		return fmt.Errorf("disk %q: %w", d.file.Name(), err)
	}
	if d.isDevice {
		// Another host may have written to the device since we cached it. Shared
		// file systems see to that themselves.
		_ = unix.Fadvise(d.fd, 0, 0, unix.FADV_DONTNEED)
	}
	if _, err := d.checkMark(); err != nil {
		d.unlock()
		return fmt.Errorf("disk %q: %w", d.file.Name(), err)
	}
	d.acceptMarked = false
	d.checkSize()
	return nil
}

// checkMark returns the first block.
func (d *disk) checkMark() ([]byte, error) {
	start := make([]byte, d.info.BlockSize)
	if err := (&executor{disk: d}).transfer(unix.SYS_PREADV2, d.fd, []block.Segment{{Data: start}}, 0, 0); err != nil && !errors.Is(err, errShrunk) {
		return nil, fmt.Errorf("%w: check the storage behind it", err)
	}
	if d.acceptMarked {
		return start, nil
	}
	return start, mark.Check(start, d.names)
}

// Stop writes the cache out, as QEMU does, so that the next holder of the lock
// finds the data even on another host.
func (d *disk) Stop() {
	if d.dirty.Swap(false) {
		if err := d.sync(); err != nil {
			d.log.Error("the guest's last writes may not have reached storage", zap.Error(err))
		}
	}
	d.unlock()
}

func (d *disk) Close() error {
	close(d.closed)
	d.watcher.Wait()
	d.Stop()
	defer d.life.Close()
	return d.file.Close()
}

// measure returns the number of bytes that the file has now.
func (d *disk) measure() (uint64, error) {
	// A seek would wait for a job's search for holes. A look at the file's times would have
	// the next write store them afresh, and unix.Statx would allocate.
	if d.local && !d.isDevice {
		var st unix.Statx_t
		var noName byte
		_, _, errno := unix.Syscall6(unix.SYS_STATX, uintptr(d.fd), uintptr(unsafe.Pointer(&noName)), unix.AT_EMPTY_PATH, unix.STATX_SIZE, uintptr(unsafe.Pointer(&st)), 0)
		if errno == 0 {
			return st.Size, nil
		}
	}
	n, err := unix.Seek(d.fd, 0, io.SeekEnd)
	if err != nil {
		return 0, fmt.Errorf("find the size: %w", err)
	}
	return uint64(n), nil
}

func (d *disk) watchSize() {
	ticker := time.NewTicker(sizeInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			d.checkSize()
		case <-d.closed:
			return
		}
	}
}

func (d *disk) checkSize() {
	d.sizing.Lock()
	defer d.sizing.Unlock()
	length, err := d.length()
	if err != nil {
		return // requests will fail and say so
	}
	old, now := d.size.Load(), length-length%uint64(d.info.BlockSize)
	if now < old && !d.shrunk {
		d.log.Error("the file has shrunk, and requests beyond its end will fail; restore it, or restart the VM and the sidecar",
			zap.Uint64("size", now), zap.Uint64("guest_size", old))
	}
	d.shrunk = now < old
	if now > old {
		d.size.Store(now)
		d.log.Info("the file has grown", zap.Uint64("size", now))
		select {
		case d.resized <- struct{}{}:
		default:
		}
	}
}
