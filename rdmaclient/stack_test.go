package rdmaclient

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// openHost puts the NVMe host on the client.
func (f *fixture) openHost(dialer nvme.Dialer, opts nvme.Options) *nvme.Host {
	opts.Memory = f.client
	host, err := nvme.Open(f.Context(), []nvme.Dialer{dialer}, opts)
	f.must(err)
	f.Cleanup(func() { host.Close() })
	return host
}

// serve puts a VM on a disk.
func (f *fixture) serve(disk block.Device, opts vhostuser.Options, vmOpts frontend.Options) *frontend.VM {
	vm, err := frontend.Dial(f.listen(disk, opts), vmOpts)
	f.must(err)
	f.Cleanup(func() { vm.Close() })
	return vm
}

// listen serves a disk, and returns its socket.
func (f *fixture) listen(disk block.Device, opts vhostuser.Options) string {
	dir, err := os.MkdirTemp("", "rdma") // a test's name can be too long for a socket
	f.must(err)
	f.Cleanup(func() { os.RemoveAll(dir) })
	socket := filepath.Join(dir, "disk.sock")
	listener, err := vhostuser.Listen(socket, vhostuser.ListenOptions{})
	f.must(err)
	server, err := vhostuser.NewServer(disk, opts)
	f.must(err)
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- server.Serve(ctx, listener) }()
	f.Cleanup(func() {
		cancel()
		f.must(<-served)
	})
	return socket
}

// verify runs a checking load on two workers, through the whole stack.
func (f *fixture) verify(target *server, opts Options, load loadtest.Load) (*nvme.Host, error) {
	f.machine.Accept = target.accept
	host := f.start(opts).openHost(f.client.Dialer("192.0.2.1", 4420), nvme.Options{Subsystem: testNQN, Queues: 2, QueueSize: 16})
	vm := f.serve(host, vhostuser.Options{Workers: 2, Poll: vhostuser.PollNever},
		frontend.Options{Queues: 2, Memory: frontend.MemoryOptions{Size: 8 * mib, Regions: 2}})
	load.Length, load.Depth, load.MaxSize = 256<<10, 4, 32<<10
	_, err := loadtest.Verify(f.Context(), vm, load)
	return host, err
}

func TestIntegrityInEveryMode(t *testing.T) {
	for seed, mode := range Modes() {
		for _, protect := range []Protection{ProtectWindow, ProtectRegion} {
			if mode == ImplicitODP && protect == ProtectRegion {
				continue
			}
			t.Run(fmt.Sprint(mode, "/", protect), func(t *testing.T) {
				t.Parallel()
				f, target := newFixture(t), newListServer()
				target.neverRevokes = seed%2 == 0
				opts := Options{Modes: []Mode{mode}, Protect: protect, Copy: CopyAvoid}
				if mode == Cache {
					opts.PinBudget = 4 * mib
				}
				host, err := f.with(withWhatItAsks(opts)).verify(target, opts, loadtest.Load{Seed: uint64(seed), Requests: 100, PunchEvery: 20})
				f.must(err)
				s := host.Status()
				target.mu.Lock()
				defer target.mu.Unlock()
				if direct := mode != Bounce; s.Reconnects > 0 || (s.BytesZeroCopy > 0) != direct || (target.mostRanges > 1) != (direct && f.mlx5 == nil) {
					t.Errorf("up to %d descriptors; status %+v", target.mostRanges, s)
				}
				if n := f.nic.Counts().StaleAccesses; n > 0 {
					t.Errorf("the NIC touched a replaced page %d times", n)
				}
			})
		}
	}
}

func TestWholePagesOnlyGetWholePages(t *testing.T) {
	f := setup{pagesOnly}.apply(t)
	host, err := f.verify(newServer(), only(ODP), loadtest.Load{Requests: 200})
	if s := host.Status(); err != nil || s.BytesZeroCopy == 0 || s.BytesCopied == 0 {
		t.Errorf("%v; status %+v", err, s)
	}
}

// This shows that the fake's pins go stale.
func TestDiscardsCorruptWithoutTheDetector(t *testing.T) {
	opts := only(Locked)
	opts.NeverDiscarded = true
	f := newFixture(t)
	if _, err := f.verify(newServer(), opts, loadtest.Load{Requests: 500, PunchEvery: 2}); err == nil || f.nic.Counts().StaleAccesses == 0 {
		t.Errorf("got %v", err)
	}
}
