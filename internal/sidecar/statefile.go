package sidecar

import (
	"context"
	"errors"
	"fmt"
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

	dir, err := makeFolder(f.stateDir, 0o700)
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
