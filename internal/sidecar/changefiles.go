package sidecar

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"go.uber.org/zap"
)

const (
	changesVersion = 1
	// ChangesSuffix and PermanentSuffix follow a sidecar's name in the names of its files of changes.
	ChangesSuffix   = ".changes"
	PermanentSuffix = ".permanent"
)

// changeFiles is where a sidecar's changes are kept. Neither file exists while it would add nothing.
type changeFiles struct {
	current, permanent string // empty for a sidecar that has no folder
	boot               string
	stored             changes // what the permanent file holds
}

func newChangeFiles(o *Options) changeFiles {
	if o.SocketDir == "" {
		return changeFiles{}
	}
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return changeFiles{
		current:   filepath.Join(o.SocketDir, o.Name+ChangesSuffix),
		permanent: filepath.Join(cmp.Or(o.StateDir, o.SocketDir), o.Name+PermanentSuffix),
		boot:      string(bytes.TrimSpace(boot)),
	}
}

// read passes over a file that it cannot trust, so that the other disks start.
func (f *changeFiles) read(log *zap.Logger) (current, permanent changes) {
	read := func(path string) (c changes) {
		if err := readChanges(path, &c); err != nil && !errors.Is(err, fs.ErrNotExist) {
			log.Error("ignoring a file of changes, so disks that were added at run time may be missing; add them again",
				zap.String("file", path), zap.String("moved_to", path+".bad"), zap.Error(errors.Join(err, os.Rename(path, path+".bad"))))
			c = changes{}
		}
		return c.clone()
	}
	current, permanent = read(f.current), read(f.permanent)
	if f.stored = permanent.clone(); current.Version == 0 || current.Boot != f.boot {
		current = permanent.clone()
	}
	return current, permanent
}

func readChanges(path string, c *changes) error {
	if err := readOwnJSON(path, c); err != nil {
		return err
	}
	if c.Version != changesVersion {
		return fmt.Errorf("it has version %d, and this build reads %d", c.Version, changesVersion)
	}
	return nil
}

// write stores the current changes both before and after the permanent ones, if those
// differ, so that a crash at any point leaves the current ones in force.
func (f *changeFiles) write(current, permanent changes) error {
	if f.current == "" {
		return nil
	}
	current.Boot, permanent.Boot = f.boot, ""
	if !permanent.equal(f.stored) {
		if _, err := makeFolder(filepath.Dir(f.permanent), 0o700); err != nil {
			return err
		}
		if err := writeChanges(f.current, current, true); err != nil {
			return err
		}
		if err := writeChanges(f.permanent, permanent, !permanent.equal(changes{})); err != nil {
			return err
		}
		f.stored = permanent.clone()
	}
	return writeChanges(f.current, current, !current.equal(permanent) || len(current.Serving) > 0)
}

func writeChanges(path string, c changes, needed bool) error {
	if !needed {
		if err := os.Remove(path); err != nil {
			if errors.Is(err, fs.ErrNotExist) {
				return nil
			}
			return err
		}
		return syncFolder(filepath.Dir(path))
	}
	c.Version = changesVersion
	return writeJSON(path, c)
}
