package localdisk

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/bits"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unsafe"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/logsample"
)

const maxBlockSize = 64 << 10

// Options configure a file disk.
type Options struct {
	ReadOnly bool
	// Shared lets others write too, if they also share, as QEMU's share-rw=on
	// does. A block device is then not claimed, so the host may mount it.
	Shared bool
	// Direct bypasses the page cache, and may make the blocks larger.
	Direct bool
	// BlockSize is by default a block device's own, and 512 for a file.
	BlockSize uint32
	// NoRing leaves every request to the threads.
	NoRing bool
	// Threads lowers the number of threads that each queue may use from [MaxThreads].
	Threads int
	// AcceptMarked lets the first Start have the file even if it has a [mark.Mark].
	AcceptMarked bool
	Logger       *zap.Logger
}

// File is what a disk from [OpenFile] can do beside the interfaces of package block.
type File interface {
	UsualBlockSize() uint32
	AwaitOrphans(ctx context.Context) error
}

// OpenFile serves a raw file or a block device.
// The disk is a block.Starter that locks the file while a VM uses it, and a
// block.Resizer.
func OpenFile(path string, o Options) (block.Device, error) {
	d, err := openFile(path, o)
	if err != nil {
		return nil, err
	}
	d.watcher.Go(d.watchSize)
	return d, nil
}

// CheckBlockSize refuses a size that a guest cannot use. 0 stands for the default.
func CheckBlockSize(size uint32) error {
	if size != 0 && (size < sectorSize || size > maxBlockSize || bits.OnesCount32(size) != 1) {
		return fmt.Errorf("block size %d is not a power of two from 512 to %d: use 512 or 4096", size, maxBlockSize)
	}
	return nil
}

// SampledLogger limits a logger, which may be nil. A guest can make requests fail as fast as it likes.
func SampledLogger(log *zap.Logger) *zap.Logger {
	return logsample.First(cmp.Or(log, zap.NewNop()), 3, 10*time.Second)
}

func openFile(path string, o Options) (*disk, error) {
	if err := CheckBlockSize(o.BlockSize); err != nil {
		return nil, err
	}
	file, err := openRaw(path, o.ReadOnly, o.Direct)
	if err != nil {
		return nil, err
	}
	d := &disk{
		file: file, fd: int(file.Fd()), claim: -1, lockWait: lockWait, shared: o.Shared, fdatasync: unix.Fdatasync,
		log:     SampledLogger(o.Logger).With(zap.String("file", path)),
		threads: cmp.Or(o.Threads, MaxThreads), acceptMarked: o.AcceptMarked,
		resized: make(chan struct{}, 1), closed: make(chan struct{}),
	}
	d.length = d.measure
	if err = d.describe(o); err == nil {
		err = d.checkContents()
	}
	if err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("disk %q: %w", path, err)
	}
	d.ring = d.local && !o.NoRing && d.showLife()
	return d, nil
}

func openRaw(path string, readOnly, direct bool) (file *os.File, err error) {
	// Look first: opening a FIFO or a terminal can block, or has effects.
	info, err := os.Stat(path)
	if err == nil {
		if kind := info.Mode().Type(); kind != 0 && kind != fs.ModeDevice {
			return nil, fmt.Errorf("disk %q is neither a file nor a block device: name a raw image, or a device such as /dev/sdb", path)
		}
		flag := os.O_RDWR
		if readOnly {
			flag = os.O_RDONLY
		}
		if direct {
			flag |= unix.O_DIRECT
		}
		if file, err = os.OpenFile(path, flag, 0); err == nil {
			return file, nil
		}
	}
	cure := "check the path"
	switch {
	case errors.Is(err, fs.ErrNotExist):
		cure = "check the path, or create the file with truncate -s SIZE"
	case errors.Is(err, unix.EINVAL) && direct:
		cure = "its file system has no O_DIRECT, so leave out --direct"
	case errors.Is(err, unix.EROFS):
		cure = "add --read-only"
	case errors.Is(err, fs.ErrPermission) && !readOnly && unix.Access(path, unix.R_OK) == nil:
		cure = "let this user write to it, or add --read-only"
	case errors.Is(err, fs.ErrPermission):
		cure = "give this user access to it"
	}
	return nil, fmt.Errorf("disk %q: %w: %s", path, errors.Unwrap(err), cure)
}

func (d *disk) describe(o Options) error {
	var st unix.Statx_t
	if err := unix.Statx(d.fd, "", unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME|unix.STATX_DIOALIGN, &st); err != nil {
		return fmt.Errorf("statx: %w", err)
	}
	d.info = block.Info{
		// Inode numbers are reused at once; with the time of birth they are not.
		Identity:  fmt.Sprintf("file:%d:%d:%d:%d.%09d", st.Dev_major, st.Dev_minor, st.Ino, st.Btime.Sec, st.Btime.Nsec),
		BlockSize: cmp.Or(o.BlockSize, sectorSize), ReadOnly: o.ReadOnly,
		MaxDiscard: maxDiscard, MaxWriteZeroes: maxWriteZeroes, SplitsRanges: true,
	}
	d.names[0] = fmt.Sprint("file ", st.Ino)
	d.names[1], _ = filepath.Abs(d.file.Name())
	if d.isDevice = st.Mode&unix.S_IFMT == unix.S_IFBLK; d.isDevice {
		if err := d.describeDevice(o, &st); err != nil {
			return err
		}
	}
	if d.usualBlockSize, d.local = d.info.BlockSize, d.isLocal(); o.Direct {
		d.setAlignment(&st)
	}
	if own := d.info.BlockSize; own > d.usualBlockSize && o.Shared && !o.ReadOnly {
		return fmt.Errorf("with O_DIRECT it has blocks of %[1]d bytes, and two writers of smaller ones would undo each other's writes: add --logical-block-size %[1]d, or leave out --direct", own)
	}
	d.info.PhysicalBlockSize = max(d.info.PhysicalBlockSize, d.info.BlockSize)
	d.info.DiscardAlignment = max(d.info.PhysicalBlockSize, 4096)
	if o.ReadOnly {
		d.info.MaxDiscard, d.info.MaxWriteZeroes = 0, 0
	}
	return nil
}

func (d *disk) describeDevice(o Options, st *unix.Statx_t) error {
	logical, err1 := unix.IoctlGetUint32(d.fd, unix.BLKSSZGET)
	physical, err2 := unix.IoctlGetUint32(d.fd, unix.BLKPBSZGET)
	optimal, err3 := unix.IoctlGetUint32(d.fd, unix.BLKIOOPT)
	readOnly, err4 := unix.IoctlGetUint32(d.fd, unix.BLKROGET)
	if err := cmp.Or(err1, err2, err3, err4); err != nil {
		return fmt.Errorf("ask the device for its block size: %w", err)
	}
	if readOnly != 0 && !o.ReadOnly {
		return errors.New("the device is read-only: add --read-only")
	}
	// The sequence number tells apart the disks that take a device number in
	// turn. Before Linux 5.15 it stays 0.
	var sequence uint64
	_ = ioctl(d.fd, unix.BLKGETDISKSEQ, &sequence)
	d.info.Identity = fmt.Sprintf("device:%d:%d:%d", st.Rdev_major, st.Rdev_minor, sequence)
	length, _ := d.length()
	d.names[0] = fmt.Sprint("block device ", length)
	d.info.BlockSize = cmp.Or(o.BlockSize, logical)
	d.info.OptimalIOSize = optimal
	if bits.OnesCount32(physical) == 1 {
		d.info.PhysicalBlockSize = physical
	}
	return nil
}

// ioctl makes a request whose argument is a pointer to T.
func ioctl[T any](fd int, request uintptr, arg *T) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(arg))); errno != 0 {
		return errno
	}
	return nil
}

// checkContents takes the size, and catches files that are not what was meant.
func (d *disk) checkContents() error {
	length, err := d.length()
	if err != nil {
		return err
	}
	tail := length % uint64(d.info.BlockSize)
	if length == tail {
		return fmt.Errorf("it has %d bytes, less than one block: give it a size with truncate -s SIZE", length)
	}
	if tail >= uint64(d.usualBlockSize) {
		return fmt.Errorf("O_DIRECT cannot reach its last %d bytes: extend it to a multiple of %d, or leave out --direct", tail, d.info.BlockSize)
	}
	if tail != 0 {
		d.log.Warn("the file ends in a partial block, which the guest will not see; extend it to a whole one",
			zap.Uint64("hidden_bytes", tail), zap.Uint32("block_size", d.info.BlockSize))
	}
	d.size.Store(length - tail)

	start, err := d.checkMark()
	if err != nil || !bytes.HasPrefix(start, []byte("QFI\xfb")) {
		return err
	}
	// A guest can write this header itself, and must not lock itself out by it.
	const cure = "only raw images are served: convert it with qemu-img convert -O raw"
	if strings.HasPrefix(strings.ToLower(filepath.Ext(d.file.Name())), ".qcow") {
		return errors.New("it is a qcow2 image, and " + cure)
	}
	d.log.Warn("the file looks like a qcow2 image, and " + cure)
	return nil
}
