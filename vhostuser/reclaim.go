package vhostuser

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

// reclaimMemory is for QEMU 7.2, which does not notice that its backend was
// restarted while the VM was paused, and so never sends the memory slots again.
// The last process listed them in the inflight area, and QEMU still has their
// files open.
func (s *session) reclaimMemory(saved []virtq.SavedRegion) error {
	files := map[guestmem.FileID]int{}
	defer func() {
		for _, fd := range files {
			_ = unix.Close(fd)
		}
	}()
	offers := make([]offered, len(saved))
	for i, r := range saved {
		fd, ok := files[r.File]
		if !ok {
			var err error
			if fd, err = openPeerFile(s.peer, r.File); err != nil {
				return err
			}
			files[r.File] = fd
		}
		offers[i] = offered{fd, r.Layout}
	}
	if err := s.changeMemory(nil, offers); err != nil {
		return err
	}
	s.log.Info("the front end skipped its handshake, as QEMU 7.2 does: reopened its memory", zap.Int("regions", len(offers)))
	return nil
}

// openPeerFile opens a file that the front end has open. The front end can write
// any file's name into the area, so only one will do that it could have sent us:
// a regular file that it holds open for reading and writing.
func openPeerFile(peer unix.Ucred, id guestmem.FileID) (int, error) {
	dir := "/proc/" + strconv.Itoa(int(peer.Pid)) + "/fd/"
	entries, err := os.ReadDir(dir)
	if err != nil {
		return -1, err
	}
	for _, entry := range entries {
		path := dir + entry.Name()
		var link, target unix.Stat_t
		if unix.Stat(path, &target) != nil || (guestmem.FileID{Device: target.Dev, Inode: target.Ino}) != id ||
			unix.Lstat(path, &link) != nil || link.Mode&0o600 != 0o600 {
			continue
		}
		// The front end can swap descriptors between those checks and the open, so
		// ownership decides: its user could open such a file by itself.
		if target.Mode&unix.S_IFMT != unix.S_IFREG || target.Uid != peer.Uid {
			return -1, errors.New("the memory file is not a regular file of the front end's user")
		}
		fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
		if err != nil {
			return -1, fmt.Errorf("open %s: %w", path, err)
		}
		if fileID(fd) == id {
			return fd, nil
		}
		_ = unix.Close(fd)
	}
	return -1, errors.New("the front end no longer has the memory file open")
}
