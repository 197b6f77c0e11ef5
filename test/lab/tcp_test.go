//go:build e2e

package lab

import (
	"fmt"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestTCPWithAndWithoutDigests(t *testing.T) {
	subsystem := rig.NewSubsystem(t)
	namespace := subsystem.AddNamespace(rig.NamespaceOptions{})
	plain, smallCapsule := subsystem.AddPort(rig.TCP, rig.IPv4), subsystem.AddPort(rig.TCP, rig.IPv6, rig.InlineSize(4096))
	for seed, tc := range []struct {
		port   *rig.Port
		flags  string
		reason string // for copies
	}{
		{plain, "--copy=avoid", ""},
		{plain, "--hdr-digest", "cheaper"},
		{plain, "--data-digest", "digest"},
		{smallCapsule, "--hdr-digest --data-digest", "digest"},
	} {
		t.Run(tc.flags, func(t *testing.T) {
			disk := faultrig.Start(t, append(strings.Fields(tc.flags), "--target", tc.port.URL())...)
			load := disk.StartLoad(loadtest.Load{Seed: uint64(seed), Depth: 4, MaxSize: 256 << 10})
			load.Advance(uint64(rig.Count(300, 10000)))
			load.Finish(namespace)
			s := disk.Now()
			if s.Reconnects != 0 || s.BytesCopied != s.CopiedByReason[tc.reason] || (s.BytesZeroCopy == 0) != (tc.reason == "digest") {
				t.Errorf("%d reconnects, %d bytes direct, copies %v", s.Reconnects, s.BytesZeroCopy, s.CopiedByReason)
			}
		})
	}
}

func TestDiscoveredURLsWork(t *testing.T) {
	subsystem := rig.NewSubsystem(t)
	subsystem.AddNamespace(rig.NamespaceOptions{}).Write(0, faultrig.Filled('d'))
	for _, port := range []*rig.Port{subsystem.AddPort(rig.TCP, rig.IPv6), subsystem.AddPort(rig.RDMA, rig.IPv4)} {
		// Each VM ends with its subtest, or the next would wait for the volume.
		t.Run(string(port.Transport), func(t *testing.T) {
			listed := rig.Run(t, rig.Binary(t), "discover", strings.TrimSuffix(port.URL(), "/"+subsystem.NQN))
			if fields := strings.Fields(listed); len(fields) == 0 || fields[0] != port.URL() {
				t.Fatalf("discover lists %q, want %s", listed, port.URL())
			}
			faultrig.Start(t, "--target", port.URL()).Expect(0, 'd')
		})
	}
}

// A rebooted Linux target gives its namespaces new identifiers unless told not to.
func TestRebuiltTargetWithNewIdentifiersIsRefused(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	disk := faultrig.Start(t, "--target", target.URL, "--reconnect-delay", "100ms")
	disk.Write(0, 'a')
	rebuild := func(uuid string) {
		target.Destroy()
		target.Namespace.UUID = uuid
		target.Rebuild()
	}
	own := target.Namespace.UUID
	rebuild("11111111-2222-4333-8444-555555555555")
	write := disk.Begin(0, frontend.TypeWrite, 0, 'b')
	disk.Until("the cure to be named", func(s control.Status) bool { return strings.Contains(s.Paths[0].Error, "device_uuid") })
	if got := fmt.Sprintf("%c", target.Namespace.Read(0, 512)[0]); got != "a" || write.Done() {
		t.Fatalf("the stranger holds %q, and the write is done: %v", got, write.Done())
	}
	rebuild(own)
	disk.Must(write.Wait())
	disk.Expect(0, 'b')
}
