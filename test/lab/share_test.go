//go:build e2e

package lab

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/zerocopy"
)

// The shares depend on how fast this machine pins and copies, so only their sum is checked.
func TestZeroCopyShareOfARealGuest(t *testing.T) {
	rig.OnlyInSoak(t)
	for _, job := range zerocopy.Jobs {
		t.Run(job.Name, func(t *testing.T) {
			sidecar := rig.StartSidecar(t, "--target", rig.NewTarget(t, rig.NamespaceOptions{Size: 64 << 20}).URL)
			share := job.Measure(rig.StartGuest(t, rig.GuestOptions{Disks: []string{sidecar.Socket}}), func() nvme.Counters {
				s, _ := memoryStatus(t, sidecar)
				return nvme.Counters{BytesZeroCopy: s.BytesZeroCopy, BytesCopied: s.BytesCopied, CopiedByReason: s.CopiedByReason}
			})
			t.Log(share)
			sum := share.ZeroCopy
			for _, part := range share.Copied {
				sum += part
			}
			if share.ZeroCopy == 0 || sum < 99 || sum > 101 {
				t.Error("the reasons do not account for every byte")
			}
		})
	}
}
