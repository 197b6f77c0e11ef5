//go:build e2e

package lab

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The guests beside the lab go through every event of a VM's life. This one shows
// the two in which it matters that a NIC, and not the CPU, writes its memory.
func TestKillsAndMigrationOverRDMA(t *testing.T) {
	rig.OnlyInSoak(t)
	const size = 2 << 20
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	start := func(incoming bool) (*rig.Sidecar, *rig.Guest, string) {
		sidecar, ram := rig.StartSidecar(t, "--target", target.URL, "--copy", "avoid"), rig.Dir(t)+"/ram"
		return sidecar, rig.StartGuest(t, rig.GuestOptions{Disks: []string{sidecar.Socket}, MemoryFile: ram, Incoming: incoming, Paused: incoming}), ram
	}
	sidecar, guest, ram := start(false)
	guest.WaitDisk("vda")
	guest.StartLoad(workload.Options{Size: size, Workers: 8, Align: 4096, ReadPercent: 70})

	replays := 0
	for range 20 {
		time.Sleep(rand.N(200 * time.Millisecond))
		sidecar.Restart()
		guest.WaitProgress(20)
		if strings.Contains(sidecar.Log(), "replaying") {
			replays++
		}
	}
	t.Logf("%d of 20 kills left requests open", replays)

	guest.StartReader("vda", 0, size)
	for range 2 {
		nextSidecar, next, nextRAM := start(true)
		guest.QMP("migrate-set-parameters", map[string]any{"max-bandwidth": 1 << 30, "downtime-limit": 2000})
		guest.MigrateTo(next)
		if sidecar.Status().Number("bytes_zero_copy") == 0 {
			t.Error("the NIC wrote nothing to the guest")
		}
		rig.Run(t, "cmp", ram, nextRAM)
		guest.Kill()
		sidecar.Stop()
		sidecar, guest, ram = nextSidecar, next, nextRAM
		guest.Resume()
		guest.WaitReady()
		guest.WaitProgress(50)
	}
	if err := guest.StopLoad().Check(bytes.NewReader(target.Namespace.Read(0, size))); err != nil {
		t.Fatal(err)
	}
}

func TestConnectsLeaveNothingBehind(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	disk := faultrig.Start(t, "--target", target.URL, "--copy", "avoid")
	released := func() bool {
		maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", disk.PID()))
		disk.Must(err)
		return !disk.Now().FrontEnd.Attached && !bytes.Contains(maps, []byte("/memfd:"))
	}
	sector := make([]byte, 512)
	_, err := disk.VM.ReadAt(sector, 0)
	disk.Must(err)
	attached := disk.Usage()
	disk.Must(disk.VM.Close())
	rig.Eventually(t, "the memory to be released", released)
	before := disk.Usage()
	if before.PinnedKiB >= attached.PinnedKiB {
		t.Fatalf("the VM pinned nothing: %+v, then %+v", attached, before)
	}

	for i := range rig.Count(12, 1000) {
		vm, err := frontend.Dial(disk.Socket, frontend.Options{
			QueueSize: 8, MemSlots: i%2 == 0, Timeout: rig.Patience, Memory: frontend.MemoryOptions{Size: 1 << 20, Regions: 2},
		})
		disk.Must(err)
		_, err = vm.ReadAt(sector, 0)
		disk.Must(err)
		switch i % 3 {
		case 1:
			disk.Must(vm.Stop())
		case 2: // it vanishes with a request open
			disk.Must(vm.Queue(0).Submit(&frontend.Request{Type: frontend.TypeFlush}))
			vm.Queue(0).Kick()
		}
		disk.Must(vm.Close())
	}
	rig.Eventually(t, "the memory to be released", released)
	t.Logf("from %+v to %+v", before, disk.ExpectNoGrowth(before))
}
