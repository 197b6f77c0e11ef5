package image

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"
)

func TestNewOutputRefuses(t *testing.T) {
	t.Chdir(t.TempDir())
	writeFile(t, "file", nil)
	must(t, os.Symlink("file", "link"))
	must(t, syscall.Mkfifo("pipe", 0o600))
	for _, test := range []struct {
		path, format string
		overwrite    bool
		want         string
	}{
		{"file", "", false, "--force"},
		{".", "", true, "is a folder"},
		{"new/", "", true, "no file name"},
		{"link", "", true, "symbolic link"},
		{"pipe", "", true, "device, pipe or socket"},
		{"missing/new", "", false, "writable folder"},
		{"new", "dmg", false, "--format takes"},
	} {
		_, err := NewOutput(t.Context(), test.path, test.format, test.overwrite)
		wantError(t, err, test.want)
	}
	_, err := NewOutput(t.Context(), "new", "", false)
	must(t, err)
	wantFiles(t, "file", "link", "pipe")
}

func TestCommitReplacesOnlyWithOverwrite(t *testing.T) {
	socket, _ := (&memory{data: sparseData()}).serve(t)
	for _, overwrite := range []bool{false, true} {
		t.Chdir(t.TempDir())
		o, err := NewOutput(t.Context(), "a", "", overwrite)
		must(t, err)
		must(t, o.CopyFrom(t.Context(), socket, nil))
		want := []byte("appeared meanwhile")
		writeFile(t, "a", want)
		if err := o.Commit(); overwrite {
			must(t, err)
			want = sparseData()
		} else {
			wantError(t, err, "--force")
			if err := renameNoReplace(o.draft, "a"); !errors.Is(err, os.ErrExist) {
				t.Errorf("renameNoReplace: %v", err)
			}
		}
		o.Discard()
		wantFiles(t, "a")
		if !bytes.Equal(readFile(t, "a"), want) {
			t.Errorf("with overwrite=%v the file has the wrong data", overwrite)
		}
	}
}

func TestVMDKRecordsItsFinalName(t *testing.T) {
	t.Chdir(t.TempDir())
	socket, _ := (&memory{data: sparseData()}).serve(t)
	o, err := NewOutput(t.Context(), "a.vmdk", "", false)
	must(t, err)
	must(t, o.CopyFrom(t.Context(), socket, nil))
	must(t, o.Commit())
	if !bytes.Contains(readFile(t, "a.vmdk"), []byte(`SPARSE "a.vmdk"`)) {
		t.Error("the descriptor names another file")
	}
}

func TestFailedCopyLeavesNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	o, err := NewOutput(t.Context(), "a.qcow2", "", false)
	must(t, err)

	socket, _ := (&memory{data: sparseData(), onRead: func(context.Context) error { return os.ErrInvalid }}).serve(t)
	wantError(t, o.CopyFrom(t.Context(), socket, nil), "a.qcow2", "Input/output error")
	wantError(t, o.Commit(), "nothing has been copied")
	wantFiles(t)

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	socket, _ = (&memory{data: sparseData(), onRead: func(connection context.Context) error {
		cancel()
		<-connection.Done()
		return connection.Err()
	}}).serve(t)
	if err := o.CopyFrom(ctx, socket, nil); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want a cancellation", err)
	}
	wantFiles(t)
}

func TestQemuImgDiesWithItsParent(t *testing.T) {
	const socketVariable = "IMAGE_TEST_SOCKET"
	if socket := os.Getenv(socketVariable); socket != "" {
		o, err := NewOutput(t.Context(), "a", "", false)
		must(t, err)
		t.Fatal("the copy ended:", o.CopyFrom(t.Context(), socket, nil))
	}
	reading := make(chan context.Context, 1)
	var once sync.Once
	socket, _ := (&memory{data: make([]byte, blockSize), onRead: func(connection context.Context) error {
		once.Do(func() { reading <- connection })
		<-connection.Done()
		return connection.Err()
	}}).serve(t)
	self, err := os.Executable()
	must(t, err)
	parent := exec.Command(self, "-test.run=^"+t.Name()+"$")
	parent.Dir, parent.Env = t.TempDir(), append(os.Environ(), socketVariable+"="+socket)
	must(t, parent.Start())
	exited := make(chan error)
	go func() { exited <- parent.Wait() }()
	select {
	case err := <-exited:
		t.Fatalf("the parent ended by itself: %v", err)
	case connection := <-reading:
		must(t, parent.Process.Kill())
		<-exited
		<-connection.Done()
	}
}
