// Package statelock keeps other processes off a disk's state file.
package statelock

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// Suffix follows the state file's name in that of its lock.
const Suffix = ".lock"

// Lock is held for as long as the state file is in use. The socket cannot serve as one: a
// process that is told to stop gives that up at once, and may raise fences long after.
// The lock is on a file of its own, since the state file is replaced whole.
type Lock struct{ file *os.File }

// Acquire waits up to patience for the last process to let go. Its errors, other than
// the context's, end in "choose another", so that the caller can add how.
func Acquire(ctx context.Context, state string, patience time.Duration, log *zap.Logger) (*Lock, error) {
	deadline := time.Now().Add(patience)
	for logged := false; ; logged = true {
		lock, err := tryLock(state + Suffix)
		switch {
		case err == nil:
			return lock, nil
		case !errors.Is(err, unix.EWOULDBLOCK):
			return nil, fmt.Errorf("write the state file: %w; make its folder writable, or choose another", err)
		case time.Now().After(deadline):
			return nil, fmt.Errorf("another process is using the state file %s; stop that one, or choose another", state)
		case !logged:
			log.Info("waiting for another process to let go of the state file", zap.String("file", state))
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(10 * time.Millisecond):
		}
	}
}

func tryLock(path string) (*Lock, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	if err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		// Its last holder may have removed the file since we opened it.
		held, _ := file.Stat()
		if named, _ := os.Lstat(path); os.SameFile(held, named) {
			return &Lock{file}, nil
		}
		err = unix.EWOULDBLOCK
	}
	_ = file.Close()
	return nil, err
}

// Close may be called only once, since it removes the lock's file.
func (l *Lock) Close() error {
	return errors.Join(os.Remove(l.file.Name()), l.file.Close())
}
