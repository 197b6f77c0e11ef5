//go:build e2e

package lab

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

const jobVolumeSize = 8 << 20

// twoVolumes returns one on RDMA and one on TCP.
func twoVolumes(t *testing.T) (rdma, tcp *rig.Namespace, rdmaURL, tcpURL string) {
	first, second := rig.NewTarget(t, rig.NamespaceOptions{Size: jobVolumeSize}), rig.NewSubsystem(t)
	tcp = second.AddNamespace(rig.NamespaceOptions{Size: jobVolumeSize})
	return first.Namespace, tcp, first.Port.URLByID(first.Namespace), second.AddPort(rig.TCP, rig.IPv4).URLByID(tcp)
}

func wantRefusedElsewhere(t *testing.T, url string) {
	t.Helper()
	elsewhere := rig.NewSidecar(t, "--target", url, "--hostnqn", hostBNQN)
	elsewhere.LockDir = rig.Dir(t)
	elsewhere.WantRefusal(1, "moved away")
}

// The tests on the host go through the jobs' faults. This one has a NIC reach their buffers.
func TestJobsOverRDMA(t *testing.T) {
	rdma, _, rdmaURL, tcpURL := twoVolumes(t)
	d := faultrig.Start(t, "--target", rdmaURL, "--copy", "avoid")
	d.Write(2000, 'a')
	want := rdma.Read(0, jobVolumeSize)
	uri := strings.TrimSpace(rig.Command(t, "backup", "begin", d.Socket, "--checkpoint", "first"))
	load := d.StartLoad(loadtest.Load{Seed: 1, Length: 1 << 20, Depth: 2, MaxSize: 16 << 10})
	if rig.Run(t, "nbdcopy", uri, "-") != string(want) {
		t.Error("the backup is not of its instant")
	}
	rig.Command(t, "backup", "end", d.Socket)
	for _, url := range []string{tcpURL, rdmaURL} {
		t.Log(rig.Command(t, "move", d.Socket, "--target", url, "--force"))
		load.Advance(50)
	}
	if load.Finish(rdma); d.Now().BytesZeroCopy == 0 {
		t.Errorf("after the move back, the guest's data is copied: %v", d.Now().CopiedByReason)
	}
}

func TestAnImportedImageBootsOverRDMA(t *testing.T) {
	rig.OnlyInSoak(t)
	raw, dir := rig.File(t, 64<<20), rig.Dir(t)
	rig.InstallLinux(t, raw, rig.GuestBoot(t))
	rig.Run(t, "qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, dir+"/linux.qcow2")
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	rig.Command(t, "import", dir+"/linux.qcow2", "--target", target.URL, "--lock-dir", rig.LockDir(t))
	sidecar := rig.StartSidecar(t, "--target", target.URL)
	guest := rig.StartGuest(t, rig.GuestOptions{Disks: []string{sidecar.Socket}, DiskOptions: ",bootindex=0", FromDisk: true})
	guest.WaitReady()
	guest.WaitDisk("vda")
	if got := guest.Shell("cat /proc/cmdline"); !strings.Contains(got, "BOOT_IMAGE=/vmlinuz") {
		t.Errorf("the guest did not come from the boot loader on its disk:\n%s", got)
	}
	rig.Command(t, "export", sidecar.Socket, dir+"/export.qcow2")
	rig.Run(t, "qemu-img", "compare", dir+"/linux.qcow2", dir+"/export.qcow2")
}

// startLoadedGuest has a guest verify its writes on the first half of a disk.
func startLoadedGuest(t *testing.T, sidecar *rig.Sidecar) *rig.Guest {
	guest := rig.StartGuest(t, rig.GuestOptions{Disks: []string{sidecar.Socket}})
	guest.WaitDisk("vda")
	guest.StartLoad(workload.Options{Size: jobVolumeSize / 2, Workers: 8, MaxIO: 8 << 10, ReadPercent: 30})
	return guest
}

func TestBackupsOfARealGuest(t *testing.T) {
	rig.OnlyInSoak(t)
	volume, _, url, _ := twoVolumes(t)
	sidecar := rig.StartSidecar(t, "--target", url)
	guest := startLoadedGuest(t, sidecar)
	var image []byte
	for i := range 4 {
		if guest.WaitProgress(10); i == 2 {
			sidecar.Restart()
			guest.WaitProgress(10)
		}
		begin := []string{"backup", "begin", sidecar.Socket, "--checkpoint", fmt.Sprint("c", i)}
		if i > 0 {
			begin = append(begin, "--since", fmt.Sprint("c", i-1))
		}
		// With QEMU frozen the rings still run, and the target's store shows the instant.
		guest.Freeze()
		rig.Eventually(t, "the last requests", func() bool { return sidecar.Status().Number("in_flight") == 0 })
		uri, instant := strings.TrimSpace(rig.Command(t, begin...)), volume.Read(0, jobVolumeSize)
		guest.Thaw()
		if guest.WaitProgress(20); i == 0 {
			image = rig.ReadImage(t, "raw", uri)
		} else {
			t.Logf("%d bytes are dirty", rig.ApplyChanges(t, image, uri, begin[6]))
		}
		rig.Command(t, "backup", "end", sidecar.Socket)
		if !bytes.Equal(image, instant) || bytes.Equal(instant, volume.Read(0, jobVolumeSize)) {
			t.Fatalf("backup %d does not restore its instant, or the guest has not written since", i)
		}
	}
	if err := guest.StopLoad().Check(bytes.NewReader(volume.Read(0, jobVolumeSize/2))); err != nil {
		t.Fatal(err)
	}
}

func TestARealGuestsDiskMovesToTCPAndBack(t *testing.T) {
	rig.OnlyInSoak(t)
	rdma, _, rdmaURL, tcpURL := twoVolumes(t)
	sidecar := rig.StartSidecar(t, "--target", rdmaURL)
	guest := startLoadedGuest(t, sidecar)
	move := func(from, to string) {
		t.Helper()
		t.Log(rig.Command(t, "move", sidecar.Socket, "--target", to, "--force"))
		guest.WaitProgress(50)
		wantRefusedElsewhere(t, from)
	}
	move(rdmaURL, tcpURL)
	sidecar.Restart()
	guest.WaitProgress(20)
	// This host was made ready for a migration while the disk was still on TCP.
	stale := rig.NewSidecar(t, "--target", tcpURL, "--hostnqn", hostBNQN)
	stale.LockDir = rig.Dir(t)
	stale.Start()
	move(tcpURL, rdmaURL)
	if err := guest.StopLoad().Check(bytes.NewReader(rdma.Read(0, jobVolumeSize/2))); err != nil {
		t.Fatal(err)
	}

	next := rig.StartGuest(t, rig.GuestOptions{Disks: []string{stale.Socket}, Incoming: true, Paused: true})
	guest.QMP("migrate-set-parameters", map[string]any{"max-bandwidth": 1 << 30, "downtime-limit": 2000})
	guest.MigrateTo(next)
	next.Resume()
	rig.Eventually(t, "the refusal", func() bool { return strings.Contains(stale.Status().Text("writer.problem"), "moved away") })
	if n := stale.Status().Number("requests"); n != 0 {
		t.Errorf("the old volume has served %d requests", n)
	}
}
