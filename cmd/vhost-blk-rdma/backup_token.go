package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// tokenLife is how long a backup that has failed keeps others off its disks.
const tokenLife = time.Hour

// backupToken is a link beside a disk's socket that has a backup's ID, from backup begin to
// backup end. Those commands name only the disk. Without it, a script whose backup had failed
// could read from the next script's, end that, and take its own for good.
type backupToken string

func tokenOf(socket string) backupToken { return backupToken(socket + ".backup") }

// id is empty if there is no token.
func (t backupToken) id() string {
	id, _ := os.Readlink(string(t))
	return id
}

func (t backupToken) remove() { _ = os.Remove(string(t)) }

func (t backupToken) set(id string) error {
	t.remove()
	if err := os.Symlink(id, string(t)); err != nil {
		return fmt.Errorf("make %s: %w; run this as root or as the sidecar's user", t, errors.Unwrap(err))
	}
	return nil
}

// checkEnded refuses a disk whose last backup has failed lately, unless its user has heard of that.
func checkEnded(ctx context.Context, client *control.Client, disk control.Status) error {
	token := tokenOf(disk.Socket)
	info, err := os.Lstat(string(token))
	if err != nil {
		return nil
	}
	failedAgo := disk.UptimeSeconds
	if last, err := client.Job(ctx, token.id()); err == nil {
		if last.State != control.JobFailed {
			return nil
		}
		failedAgo = time.Since(info.ModTime()).Seconds() - last.Seconds
	}
	if failedAgo > tokenLife.Seconds() {
		return nil
	}
	return fmt.Errorf("the last backup of %s has failed, and its client may not know yet; run '%s backup end' first", control.Printable(disk.Name), program)
}
