//go:build e2e

package verbs

import (
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The lab has no iWARP device, but the connection manager works alike on RoCE.
func TestLabLoopbackThroughCM(t *testing.T) {
	rig.RequireLab(t)
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	e, err := System().Resolve(t.Context(), Route{Destination: netip.MustParseAddrPort(rig.IPv4 + ":4420"), Timeout: time.Minute})
	must(err)
	dev, err := e.OpenDevice(func(Event) {})
	must(err)
	must(e.Close())
	mem, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(err)
	region, err := dev.Register(mem, LocalWrite|RemoteRead)
	must(err)
	near, far, err := dev.(*device).loopbackThroughCM(t.Context(), QueueSize{Sends: 1, Receives: 1, SGEs: 1})
	must(err)

	copy(mem, "hello")
	read := SendWR{Op: OpRead, Flags: Signaled, Addr: Address(mem), Key: region.RemoteKey, Count: 1}
	read.SGEs[0] = SGE{Address(mem[100:]), 5, region.LocalKey}
	must(far.Post(nil, []SendWR{read}))
	var done [1]Completion
	rig.Eventually(t, "the read", func() bool { n, _ := far.Poll(done[:]); return n == 1 })
	if done[0].Status != 0 || string(mem[100:105]) != "hello" {
		t.Errorf("status %d, data %q", done[0].Status, mem[100:105])
	}
	must(near.Close())
	must(far.Close())
	must(dev.Deregister(region))
	must(dev.Close())
}
