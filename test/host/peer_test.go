//go:build e2e

package host

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/localdisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// startStorageDaemon serves a file through qemu-storage-daemon.
func startStorageDaemon(t *testing.T, file string) (daemon *rig.Process, socket string) {
	socket = filepath.Join(rig.Dir(t), "peer.sock")
	daemon = rig.Start(t, rig.Tool(t, "qemu-storage-daemon"),
		"--blockdev", "driver=file,node-name=disk,discard=unmap,filename="+file,
		"--export", "type=vhost-user-blk,id=disk,node-name=disk,writable=on,num-queues=4,addr.type=unix,addr.path="+socket)
	rig.Eventually(t, "qemu-storage-daemon's socket", func() bool { return rig.Listening(socket) })
	return daemon, socket
}

// Our front end judges our server, so another's server has to judge it.
func TestFrontEndWorksWithStorageDaemon(t *testing.T) {
	for name, o := range map[string]frontend.Options{
		"defaults":            {},
		"queues, wrapping":    {Queues: 4, StartIndex: 65500},
		"no acknowledgements": {WithoutProtocol: frontend.ProtocolReplyAck, Without: frontend.FeatureEventIdx},
		// The daemon takes an indirect buffer across two regions for a loop.
		"table": {Without: frontend.FeatureIndirect, Memory: frontend.MemoryOptions{Regions: 8, OneFile: true}},
		"slots": {Without: frontend.FeatureIndirect, Memory: frontend.MemoryOptions{Regions: 30}},
	} {
		t.Run(name, func(t *testing.T) {
			file := rig.File(t, 4<<20)
			_, socket := startStorageDaemon(t, file)
			vm, err := frontend.Dial(socket, o)
			if err != nil {
				t.Fatal(err)
			}
			defer vm.Close()
			verifier, err := loadtest.NewVerifier(vm, loadtest.Load{Requests: 1000, PunchEvery: 100})
			if err != nil {
				t.Fatal(err)
			}
			stored, err := os.Open(file)
			if err != nil {
				t.Fatal(err)
			}
			defer stored.Close()
			run := func() error { _, err := verifier.Run(t.Context()); return err }
			check := func() error { return verifier.Check(stored) }
			for i, step := range []func() error{run, vm.Stop, vm.Start, run, vm.Reconnect, run, vm.Reset, vm.Start, run, check} {
				if err := step(); err != nil {
					t.Fatalf("step %d: %v", i, err)
				}
			}
		})
	}
}

func TestBenchLoadsStorageDaemon(t *testing.T) {
	_, socket := startStorageDaemon(t, rig.File(t, 4<<20))
	out := rig.Run(t, rig.Binary(t), "bench", "--socket-path", socket, "--duration", "200ms", "--queues", "2",
		"--block-size", "32k", "--scatter", "--regions", "20", "--write=50", "--json")
	var r bench.Result
	if err := json.Unmarshal([]byte(out), &r); err != nil || r.Requests < 64 || r.Errors != 0 || r.Latency.P50 <= 0 || r.BackendCores <= 0 {
		t.Errorf("%v: %s", err, out)
	}
}

func TestFileLockIsQEMUs(t *testing.T) {
	file := rig.File(t, 1<<20)
	disk, err := localdisk.OpenFile(file, localdisk.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer disk.Close()
	lock := disk.(block.Starter)
	write := func() rig.Result { return rig.Try(t, rig.Tool(t, "qemu-io"), "-f", "raw", "-c", "write 0 512", file) }

	if err := lock.Start(); err != nil {
		t.Fatal(err)
	}
	if r := write(); r.Code == 0 || !strings.Contains(r.Stderr, "lock") {
		t.Errorf("qemu-io on a disk in use: %+v", r)
	}
	lock.Stop()
	if r := write(); r.Code != 0 {
		t.Errorf("qemu-io on a stopped disk: %+v", r)
	}

	daemon, _ := startStorageDaemon(t, file)
	if err := lock.Start(); err == nil || !strings.Contains(err.Error(), "another process has locked it") {
		t.Errorf("a start while QEMU has the file: %v", err)
	}
	daemon.Stop()
	if err := lock.Start(); err != nil {
		t.Error(err)
	}
}
