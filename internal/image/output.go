package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const draftFolderPattern = ".vhost-blk-rdma-draft-*"

// Output is an image that is yet to be made. Nothing appears at its path before Commit.
type Output struct {
	path, format string
	overwrite    bool
	// A VMDK records its own file name, so the draft has the final name, in a hidden
	// folder beside the path.
	draft string
}

// NewOutput checks that the image can be made, and leaves nothing behind. A format of ""
// goes by the extension, and is otherwise raw. overwrite lets it replace a regular file.
func NewOutput(ctx context.Context, path, format string, overwrite bool) (*Output, error) {
	format, err := parseFormat(format, writableFormats)
	if err != nil {
		return nil, err
	}
	if path == "" || strings.HasSuffix(path, "/") {
		return nil, fmt.Errorf("%q has no file name; give the path of the image to make", path)
	}
	if path, err = filepath.Abs(path); err != nil {
		return nil, err
	}
	o := &Output{path: path, format: cmp.Or(format, formatOfName(path), "raw"), overwrite: overwrite}
	if err := o.checkPath(); err != nil {
		return nil, err
	}
	if _, err := output(ctx, "create", "-f", o.format, "-o", "help"); err != nil {
		if _, refused := errors.AsType[*exitError](err); refused {
			err = fmt.Errorf("this host cannot make %s images; give another --format (%w)", o.format, err)
		}
		return nil, err
	}
	defer o.Discard()
	if err := o.createDraft(); err != nil {
		return nil, err
	}
	return o, nil
}

func (o *Output) checkPath() error {
	stat, err := os.Lstat(o.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case stat.IsDir():
		return fmt.Errorf("%s is a folder; give the path of a file in it", o.path)
	case stat.Mode().Type() == fs.ModeSymlink:
		return fmt.Errorf("%s is a symbolic link; give the path of the file itself", o.path)
	case !stat.Mode().IsRegular():
		return fmt.Errorf("%s is a device, pipe or socket; give the path of a file", o.path)
	case !o.overwrite:
		return o.existsError()
	}
	return nil
}

func (o *Output) existsError() error {
	return fmt.Errorf("%s: %w; give another path, or --force to replace it", o.path, fs.ErrExist)
}

// createDraft makes the file itself, because qemu-img would let everyone read it.
func (o *Output) createDraft() error {
	folder, err := os.MkdirTemp(filepath.Dir(o.path), draftFolderPattern)
	if err == nil {
		o.draft = filepath.Join(folder, filepath.Base(o.path))
		err = os.WriteFile(o.draft, nil, 0o600)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("cannot make a file in %s: %w; give a path in a writable folder", filepath.Dir(o.path), pathErr.Err)
	}
	return err
}

// CopyFrom copies the default export of the NBD server on the Unix socket into a sparse
// draft. If it fails, there is no draft. progress may be nil.
func (o *Output) CopyFrom(ctx context.Context, socket string, progress func(fraction float64)) error {
	o.Discard()
	args := []string{"--image-opts", "-O", o.format}
	if o.format == "vpc" {
		args = append(args, "-o", "force_size=on") // or it is rounded to a disk geometry
	}
	err := o.createDraft()
	if err == nil {
		err = convert(ctx, progress, append(args, exportOptions(socket), o.draft)...)
	}
	if err != nil {
		o.Discard()
		return fmt.Errorf("writing %s: %w", o.path, err)
	}
	return nil
}

// Commit syncs the draft and puts it in place. Without overwrite, it does not replace a
// file that has appeared meanwhile.
func (o *Output) Commit() error {
	if o.draft == "" {
		return fmt.Errorf("%s: nothing has been copied", o.path)
	}
	if err := syncPath(o.draft); err != nil {
		return err
	}
	if err := o.checkPath(); err != nil {
		return err
	}
	rename := renameNoReplace
	if o.overwrite {
		rename = os.Rename
	}
	if err := rename(o.draft, o.path); errors.Is(err, fs.ErrExist) && !o.overwrite {
		return o.existsError()
	} else if err != nil {
		return fmt.Errorf("putting %s in place: %w", o.path, err)
	}
	o.Discard()
	return syncPath(filepath.Dir(o.path))
}

// Discard removes the draft. After Commit it does nothing.
func (o *Output) Discard() {
	if o.draft != "" {
		_ = os.RemoveAll(filepath.Dir(o.draft))
		o.draft = ""
	}
}

// renameNoReplace may leave the old name as well.
func renameNoReplace(from, to string) error {
	err := unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, unix.RENAME_NOREPLACE)
	if errors.Is(err, unix.EINVAL) { // NFS lacks the flag
		return os.Link(from, to)
	}
	return err
}

func syncPath(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return f.Sync()
}
