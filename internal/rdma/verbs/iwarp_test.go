//go:build e2e

package verbs

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// These tests are about iWARP. They run on soft-RoCE too, where the connection
// manager works alike.

var leastQueue = QueueSize{Sends: 1, Receives: 1, SGEs: 1}

func labCheck(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openByName(t *testing.T, name string) *device {
	t.Helper()
	rig.RequireLab(t)
	dev, err := System().Open(name)
	labCheck(t, err)
	t.Cleanup(func() { labCheck(t, dev.Close()) })
	return dev.(*device)
}

// openOnTheWay returns an endpoint that is ready to connect to an address, and its device.
func openOnTheWay(t *testing.T, address string, port uint16) (Endpoint, *device) {
	t.Helper()
	rig.RequireLab(t)
	e, err := System().Resolve(t.Context(), Route{Destination: netip.AddrPortFrom(netip.MustParseAddr(address), port), Timeout: time.Minute})
	labCheck(t, err)
	dev, err := e.OpenDevice(func(Event) {})
	labCheck(t, err)
	t.Cleanup(func() { labCheck(t, errors.Join(e.Close(), dev.Close())) })
	return e, dev.(*device)
}

// removableLink lets the kernel remove the link's devices when the test ends. With siw it
// waits for this process, in which librdmacm keeps them open.
func removableLink(t *testing.T) *rig.Link {
	var removed atomic.Bool
	var forgetting sync.WaitGroup
	t.Cleanup(func() {
		removed.Store(true)
		forgetting.Wait()
	})
	link := rig.NewLink(t)
	t.Cleanup(func() {
		forgetting.Go(func() {
			for ; !removed.Load(); time.Sleep(100 * time.Millisecond) {
				forgetRemovedDevices()
			}
		})
	})
	return link
}

// readThroughLoopback has the end that listened read from the one that called.
func readThroughLoopback(t *testing.T, dev *device) {
	t.Helper()
	mem, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	labCheck(t, err)
	region, err := dev.Register(mem, LocalWrite|RemoteWrite|RemoteRead)
	labCheck(t, err)
	defer func() { labCheck(t, errors.Join(dev.Deregister(region), unix.Munmap(mem))) }()
	near, far, err := dev.loopbackThroughCM(t.Context(), leastQueue)
	labCheck(t, err)
	defer func() { labCheck(t, errors.Join(far.Close(), near.Close())) }()

	copy(mem, "hello")
	read := SendWR{Op: OpRead, Flags: Signaled, Addr: Address(mem), Key: region.RemoteKey, Count: 1}
	read.SGEs[0] = SGE{Address(mem[100:]), 5, region.LocalKey}
	labCheck(t, far.Post(nil, []SendWR{read}))
	var done [1]Completion
	rig.Eventually(t, "the read", func() bool { n, _ := far.Poll(done[:]); return n == 1 })
	if done[0].Status != 0 || string(mem[100:105]) != "hello" {
		t.Errorf("status %d, data %q", done[0].Status, mem[100:105])
	}
}

func TestLabLoopbackThroughCM(t *testing.T) {
	for _, address := range []string{rig.IPv4, rig.IPv6} {
		t.Run("on the way to "+address, func(t *testing.T) {
			_, dev := openOnTheWay(t, address, 4420)
			readThroughLoopback(t, dev)
		})
	}
	t.Run("by name", func(t *testing.T) { readThroughLoopback(t, openByName(t, rig.FabricDevice())) })
	t.Run("of a second device", func(t *testing.T) { readThroughLoopback(t, openByName(t, removableLink(t).Device)) })
	t.Run("with no address", func(t *testing.T) {
		link := removableLink(t)
		rig.Run(t, "ip", "address", "flush", "dev", link.Interface)
		_, _, err := openByName(t, link.Device).loopbackThroughCM(t.Context(), leastQueue)
		if err == nil || !strings.Contains(err.Error(), link.Device+" has no IP address") {
			t.Errorf("got %v", err)
		}
	})
}

func TestLabLoopbackAvoidsPortsThatTCPHolds(t *testing.T) {
	dev := openByName(t, rig.FabricDevice())
	const setting, first, ports = "/proc/sys/net/ipv4/ip_local_port_range", 40000, 256
	usual, err := os.ReadFile(setting)
	labCheck(t, err)
	labCheck(t, os.WriteFile(setting, fmt.Appendln(nil, first, first+ports-1), 0))
	defer func() { labCheck(t, os.WriteFile(setting, usual, 0)) }()
	for port := first; port < first+ports; port += 8 {
		l, err := net.Listen("tcp", fmt.Sprint(rig.IPv4, ":", port))
		labCheck(t, err)
		defer l.Close()
	}
	for range 20 {
		readThroughLoopback(t, dev)
	}
}

func TestLabConnectToNoListenerIsRejected(t *testing.T) {
	e, dev := openOnTheWay(t, rig.IPv4, 4420)
	_, err := e.Connect(t.Context(), dev, leastQueue, nil, func(error) {})
	var reject *RejectError
	if !errors.As(err, &reject) || reject.Reason != RejectNoListener && reject.Reason != -int(unix.ECONNREFUSED) {
		t.Errorf("got %v", err)
	}
}

func TestLabConnectToSilenceEndsWithItsContext(t *testing.T) {
	e, dev := openOnTheWay(t, "192.0.2.99", 4420) // fabric0 drops what is sent on it.
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	start := time.Now()
	_, err := e.Connect(ctx, dev, leastQueue, nil, func(error) {})
	// TCP by itself gives up after two minutes.
	if took := time.Since(start); !errors.Is(err, context.DeadlineExceeded) || took > time.Minute {
		t.Errorf("got %v after %v", err, took)
	}
}
