package iodisk_test

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/servetest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/iodisk"
)

func TestExampleServesAVerifiedLoad(t *testing.T) {
	t.Chdir(t.TempDir())
	file, err := os.Create("disk.raw")
	must(t, err)
	defer file.Close()
	must(t, file.Truncate(mib))
	servetest.RunExample(t, Example, func(vm *frontend.VM) {
		load, err := loadtest.NewVerifier(vm, loadtest.Load{Requests: 1000, Length: mib})
		must(t, err)
		_, err = load.Run(t.Context())
		must(t, err)
		must(t, load.Check(file))
	})
}

func TestVerifiedLoadWithLargeBlocks(t *testing.T) {
	store, socket := newMemory(mib), servetest.Socket(t)
	disk, err := iodisk.New(store, iodisk.Options{Identity: "a", Size: mib, BlockSize: 4096})
	must(t, err)
	servetest.ServeDevice(t, disk, socket)
	vm := servetest.Attach(t, socket)
	_, err = loadtest.Verify(t.Context(), vm, loadtest.Load{Requests: 500, Length: mib, PunchEvery: 20})
	must(t, err)
	if got := vm.Config().BlockSize; got != 4096 {
		t.Errorf("the guest sees blocks of %d bytes", got)
	}
}

func TestReadOnlyDiskLeavesAWritableStoreAlone(t *testing.T) {
	store, socket := newMemory(mib), servetest.Socket(t)
	store.sync = func() error { t.Error("the store was synced"); return nil }
	copy(store.data, "hello, guest")
	disk, err := iodisk.NewReadOnly(store, iodisk.Options{Identity: "a", Size: mib})
	must(t, err)
	servetest.ServeDevice(t, disk, socket)
	vm, sector := servetest.Attach(t, socket), make([]byte, 512)
	if _, err := vm.WriteAt(sector, 0); err == nil || !vm.Config().ReadOnly {
		t.Errorf("a write gave %v on %+v", err, vm.Config())
	}
	must(t, vm.Flush())
	if _, err := vm.ReadAt(sector, 0); err != nil || !bytes.HasPrefix(sector, []byte("hello, guest")) {
		t.Errorf("read %.12q: %v", sector, err)
	}
}

func TestRunningVMGetsOnlyItsOwnDiskBack(t *testing.T) {
	store, socket := newMemory(mib), servetest.Socket(t)
	serve := func(identity string) (stop func()) {
		disk, err := iodisk.New(store, iodisk.Options{Identity: identity, Size: mib})
		must(t, err)
		return servetest.ServeDevice(t, disk, socket)
	}
	stop := serve("a")
	vm := servetest.Attach(t, socket)
	must(t, vm.Flush())

	stop()
	stop = serve("b")
	if err := vm.Reconnect(); err == nil {
		t.Error("the VM was given another disk")
	}
	stop()
	serve("a")
	must(t, vm.Reconnect())
	must(t, vm.Flush())
}

func TestBadOptionsAreRefused(t *testing.T) {
	for want, o := range map[string]iodisk.Options{
		"Options.Identity": {Size: mib},
		"of 0 bytes":       {Identity: "a"},
		"of -512 bytes":    {Identity: "a", Size: -512},
		"multiple of 4096": {Identity: "a", Size: 512, BlockSize: 4096},
		"power of two":     {Identity: "a", Size: 1536, BlockSize: 1536},
	} {
		if disk, err := iodisk.New(newMemory(0), o); disk != nil || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", o, err, want)
		}
	}
	if _, err := iodisk.New(nil, iodisk.Options{Identity: "a", Size: mib}); err == nil {
		t.Error("a nil store was taken")
	}
}
