package sidecar

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

const stateSuffix = ".state"

// claimState chooses the state file, and waits up to handover for a stopping
// process to leave it.
func (f *fabric) claimState(ctx context.Context, socket string, handover time.Duration) error {
	o := &f.options
	lock := func(state string) error {
		held, err := lockState(ctx, state, handover, o.Logger)
		if err == nil {
			f.locks = append(f.locks, held)
		}
		return err
	}
	switch {
	case o.StateFile != "":
		return lock(o.StateFile)
	case socket == "" && f.stateDir != "":
		return usage.Errorf("the socket has no path, so the disk has no name to use in --state-dir; give --state-file")
	case socket == "":
		o.Logger.Warn("the socket has no path, so fences will not outlive this process; give --state-file")
		return nil
	case f.stateDir == "":
		o.StateFile = socket + stateSuffix
		return lock(o.StateFile)
	}

	dir, err := makeFolder(f.stateDir)
	if err != nil {
		return fmt.Errorf("--state-dir: %w; name a folder that this user can write", err)
	}
	o.StateFile = filepath.Join(dir, control.Name(socket)+stateSuffix)
	if err := lock(o.StateFile); err != nil {
		return err
	}
	beside := socket + stateSuffix
	if sameFile(beside+lockSuffix, o.StateFile+lockSuffix) {
		return nil
	}
	if _, err := os.Lstat(beside); err != nil && unix.Access(filepath.Dir(beside), unix.W_OK) != nil {
		return nil // no process of this user can have kept its state there
	}
	// A process without --state-dir knows only this lock, so it is held to the end.
	if err := lock(beside); err != nil {
		return err
	}
	moved, err := moveState(beside, o.StateFile)
	if err != nil {
		return fmt.Errorf("move the state file %s to %s: %w; give this user both files and their folders, or name one with --state-file", beside, dir, err)
	}
	if moved {
		o.Logger.Info("moved the state file", zap.String("from", beside), zap.String("to", o.StateFile))
	}
	return nil
}

// moveState moves the state at from, if any, and leaves a link in its place.
//
// A process without --state-dir, such as an older build after a rollback, reads
// the state through that link, and replaces the link when it first stores. So
// whatever is at from, other than the link, is the newer state, and has inherited
// the fences of the other. The copy is durable before the link is made, and the
// link before the copy is used, so after a crash the move is only repeated.
func moveState(from, to string) (moved bool, err error) {
	if sameFile(from, to) {
		return false, nil
	}
	source, err := os.OpenFile(from, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err == nil {
		moved, err = true, replace(to, func(draft string) error { return copyFile(draft, source) })
		_ = source.Close()
	} else if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	if err != nil {
		return false, err
	}
	return moved, replace(from, func(draft string) error { return os.Symlink(to, draft) })
}

// replace durably puts what create makes in the place of path.
func replace(path string, create func(draft string) error) error {
	draft := path + ".new"
	_ = os.Remove(draft)
	err := create(draft)
	if err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft)
		return err
	}
	return syncFolder(filepath.Dir(path))
}

func copyFile(path string, source *os.File) error {
	if info, err := source.Stat(); err != nil || !info.Mode().IsRegular() {
		return errors.New("it is not a regular file")
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, source)
	return errors.Join(err, file.Sync(), file.Close())
}

// makeFolder returns the absolute path of a folder, which it creates if its parent exists.
func makeFolder(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err == nil {
		err = os.Mkdir(path, 0o700)
	}
	if errors.Is(err, fs.ErrExist) {
		return path, nil
	} else if err != nil {
		return "", err
	}
	return path, syncFolder(filepath.Dir(path))
}

func syncFolder(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}
