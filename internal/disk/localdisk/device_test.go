//go:build e2e

package localdisk

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func loopDevice(t *testing.T, args ...string) string {
	rig.RequireLab(t)
	path := strings.TrimSpace(rig.Run(t, "losetup", append([]string{"--find", "--show"}, args...)...))
	t.Cleanup(func() { rig.Run(t, "losetup", "--detach", path) })
	return path
}

func TestLabBlockDevice(t *testing.T) {
	file := newFile(t, 4<<20)
	path := loopDevice(t, "--sector-size", "4096", file)
	d := open(t, path, Options{})
	if info := d.Info(); info.BlockSize != 4096 || info.Size != 4<<20 {
		t.Fatalf("got %+v", info)
	}
	exercise(t, d, file)

	check(t, os.Truncate(file, 8<<20))
	rig.Run(t, "losetup", "--set-capacity", path)
	rig.Eventually(t, "the new size", func() bool { return d.Info().Size == 8<<20 })

	check(t, newWorker(t, d).do(&block.Request{Op: block.OpDiscard, Length: 8 << 20}))
	var st unix.Stat_t
	if check(t, unix.Stat(file, &st)); st.Blocks != 0 {
		t.Errorf("%d sectors are left after a discard", st.Blocks)
	}
	exercise(t, open(t, path, Options{BlockSize: 512}), file)

	other := loopDevice(t, "--read-only", file)
	if _, err := OpenFile(other, Options{}); err == nil || !strings.Contains(err.Error(), "--read-only") {
		t.Errorf("a read-only device, opened for writing: %v", err)
	}
	if open(t, other, Options{ReadOnly: true}).Info().Identity == d.Info().Identity {
		t.Error("two devices have one identity")
	}
}

func TestLabMountedDeviceIsRefused(t *testing.T) {
	path, dir := loopDevice(t, newFile(t, 8<<20)), t.TempDir()
	rig.Run(t, "mkfs.ext4", "-q", path)
	d := open(t, path, Options{})
	d.lockWait = 0
	check(t, unix.Mount(path, dir, "ext4", 0, ""))
	if err := d.Start(); !errors.Is(err, errBusy) {
		t.Errorf("a start on a mounted device: %v", err)
	}
	check(t, unix.Unmount(dir, 0))
	d.lockWait = patience
	check(t, d.Start())
	if err := unix.Mount(path, dir, "ext4", 0, ""); !errors.Is(err, unix.EBUSY) {
		t.Errorf("a mount under a running guest: %v", err)
	}
}

func TestLabSharedDeviceIsNotClaimed(t *testing.T) {
	path := loopDevice(t, newFile(t, 8<<20))
	for range 2 {
		d := open(t, path, Options{Shared: true})
		d.lockWait = 0
		check(t, d.Start())
	}
}
