package verbs

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// eventFile lets goroutines wait for a descriptor that a C library reads.
type eventFile struct {
	file    *os.File // a duplicate, known to Go's poller
	readers sync.WaitGroup
}

func newEventFile(fd int) (*eventFile, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, failed("wait for RDMA events", err)
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, failed("wait for RDMA events", err)
	}
	return &eventFile{file: os.NewFile(uintptr(dup), "RDMA events")}, nil
}

// wait calls read until it returns something other than EAGAIN. After ctx has
// ended a wait, the file is good only for close.
func (f *eventFile) wait(ctx context.Context, read func() error) error {
	raw, err := f.file.SyscallConn()
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, func() { _ = f.file.SetReadDeadline(time.Unix(1, 0)) })
	var result error
	err = raw.Read(func(uintptr) bool {
		result = read()
		return !errors.Is(result, unix.EAGAIN)
	})
	if !stop() {
		return ctx.Err()
	}
	if err != nil {
		return os.ErrClosed
	}
	return result
}

// follow calls read for every event, in the background, until close. If read
// fails, it calls broken and ends.
func (f *eventFile) follow(read func() error, broken func(error)) {
	f.readers.Go(func() {
		for {
			if err := f.wait(context.Background(), read); err != nil {
				if !errors.Is(err, os.ErrClosed) {
					broken(err)
				}
				return
			}
		}
	})
}

func (f *eventFile) close() {
	_ = f.file.Close()
	f.readers.Wait()
}
