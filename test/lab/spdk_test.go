//go:build e2e

package lab

import (
	"fmt"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// verifyOnSPDK has no other way to the store than through the disk.
func verifyOnSPDK(t *testing.T, seed uint64, args ...string) memoryDisk {
	d := attachMemory(t, rig.StartSidecar(t, args...), frontend.MemoryOptions{Size: 32 * units.MiB, Regions: 2})
	v, err := loadtest.NewVerifier(d.vm, loadtest.Load{
		Seed: seed, Requests: uint64(rig.Count(150, 5000)), PunchEvery: 25, Length: 2 * units.MiB, Depth: 8,
	})
	d.must(err)
	_, err = v.Run(t.Context())
	d.must(err)
	d.must(v.Check(d.vm))
	if s := d.Status(); s.Number("reconnects") > 0 || s.Number("retries") > 0 {
		t.Errorf("%d reconnects, %d retries", s.Number("reconnects"), s.Number("retries"))
	}
	return d
}

// wantOneCommand moves 16 scattered pages each way.
func wantOneCommand(d memoryDisk) {
	var pages []frontend.Buffer
	for range 16 {
		pages = append(pages, d.alloc(8192, 4096).Slice(0, 4096))
	}
	for _, kind := range []frontend.RequestType{frontend.TypeWrite, frontend.TypeRead} {
		before := d.Status()
		d.must(d.vm.Queue(0).Do(&frontend.Request{Type: kind, Offset: 8 * units.MiB, Buffers: pages}))
		after := d.Status()
		grew := func(name string) int64 { return after.Number(name) - before.Number(name) }
		want := int64(1)
		if kind == frontend.TypeWrite {
			want++ // its flush, since SPDK ignores FUA
		}
		if grew("commands") != want || grew("bytes_zero_copy") != 16*4096 {
			d.t.Errorf("a %v took %v commands, and moved %v bytes in place", kind, grew("commands"), grew("bytes_zero_copy"))
		}
	}
}

func TestSPDKTarget(t *testing.T) {
	for _, blockSize := range []int{512, 4096} {
		t.Run(fmt.Sprint(blockSize), func(t *testing.T) {
			target := rig.StartSPDK(t, rig.SPDKOptions{Size: 32 * units.MiB, BlockSize: blockSize, RAMDisk: true})
			t.Run("defaults", func(t *testing.T) { verifyOnSPDK(t, 1, "--target", target.URL(rig.RDMA)) })
			t.Run("tcp", func(t *testing.T) { verifyOnSPDK(t, 2, "--target", target.URL(rig.TCP)) })
			modes := []string{"direct", "odp", "locked", "cache", "bounce"}
			if blockSize != 512 {
				modes = modes[:1]
			}
			for seed, mode := range modes {
				for _, protect := range []string{"window", "region"} {
					t.Run(mode+"/"+protect, func(t *testing.T) {
						d := verifyOnSPDK(t, uint64(seed), "--target", target.URL(rig.RDMA), "--reg-modes", mode, "--protect", protect, "--copy", "avoid")
						if mode == "direct" {
							wantOneCommand(d)
						}
					})
				}
			}
		})
	}
}
