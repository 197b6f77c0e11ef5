package sidecar

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const maxJSONFile = 16 << 20

// readOwnJSON takes only a file of this user's: the folder may be open to others, and the
// file says what this process opens and who may connect to it.
func readOwnJSON(path string, v any) error {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	var st unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &st); err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || int(st.Uid) != os.Geteuid() || st.Mode&0o022 != 0 {
		return errors.New("it is not a regular file that only this user can write")
	}
	return json.NewDecoder(io.LimitReader(file, maxJSONFile)).Decode(v)
}

func writeJSON(path string, v any) error {
	text, err := json.MarshalIndent(v, "", "  ")
	if err != nil {
		return err
	}
	return replace(path, func(draft string) error { return createFile(draft, bytes.NewReader(append(text, '\n'))) })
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
	return createFile(path, source)
}

func createFile(path string, source io.Reader) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, source)
	return errors.Join(err, file.Sync(), file.Close())
}

// makeFolder returns the absolute path of a folder, which it creates if its parent exists.
func makeFolder(path string, mode os.FileMode) (string, error) {
	path, err := filepath.Abs(path)
	if err == nil {
		err = os.Mkdir(path, mode)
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

// sameFolder also matches a path such as "." to the folder's full path.
func sameFolder(a, b string) bool { return samePath(a, b) || sameFile(a, b) }

// samePath compares two paths, which need not exist yet. An empty one is like no other.
func samePath(a, b string) bool {
	place := func(path string) string {
		dir, _ := filepath.Abs(filepath.Dir(path))
		if real, err := filepath.EvalSymlinks(dir); err == nil {
			dir = real
		}
		return filepath.Join(dir, filepath.Base(path))
	}
	return a != "" && b != "" && filepath.Base(a) == filepath.Base(b) && place(a) == place(b)
}
