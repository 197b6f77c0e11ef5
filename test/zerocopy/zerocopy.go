// Package zerocopy measures what share of a real guest's I/O moves without a copy.
package zerocopy

import (
	"fmt"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// Job is a kind of work for a fresh guest, on a disk of 64 MiB.
type Job struct {
	Name         string
	prepare, run func(*rig.Guest)
}

// Jobs are those for which docs/memory.md gives the zero-copy share.
var Jobs = []Job{
	{"sequential", func(*rig.Guest) {}, func(g *rig.Guest) {
		g.Shell("dd if=/dev/zero of=/dev/vda bs=1M count=24 conv=fsync && " + dropCaches + " && dd if=/dev/vda of=/dev/null bs=1M count=24")
	}},
	{"random", func(g *rig.Guest) { g.StartLoad(workload.Options{Size: 1 << 20, Align: 4096, MaxIO: 4096}) }, func(g *rig.Guest) { g.WaitProgress(1000) }},
	{"file copy", func(g *rig.Guest) { g.FileSystem("vda") }, func(g *rig.Guest) {
		g.Shell("mount -o noinit_itable /dev/vda /mnt && mkdir /mnt/copy && cp /mnt/file* /mnt/copy && umount /mnt")
	}},
}

const dropCaches = "echo 1 >/proc/sys/vm/drop_caches"

// Share is how bytes moved, in percent.
type Share struct {
	Bytes    uint64
	ZeroCopy float64
	Copied   map[string]float64 // by reason
}

func (s Share) String() string {
	return fmt.Sprintf("%.1f%% of %d bytes zero-copy; copied, in percent: %v", s.ZeroCopy, s.Bytes, s.Copied)
}

// Measure runs the job. Its preparation is not counted.
func (j Job) Measure(g *rig.Guest, counters func() nvme.Counters) Share {
	j.prepare(g)
	before := counters()
	j.run(g)
	after := counters()
	s := Share{Bytes: after.BytesZeroCopy + after.BytesCopied - before.BytesZeroCopy - before.BytesCopied, Copied: map[string]float64{}}
	percent := func(n uint64) float64 { return float64(1000*n/s.Bytes) / 10 }
	s.ZeroCopy = percent(after.BytesZeroCopy - before.BytesZeroCopy)
	for reason, n := range after.CopiedByReason {
		if n > before.CopiedByReason[reason] {
			s.Copied[reason] = percent(n - before.CopiedByReason[reason])
		}
	}
	return s
}
