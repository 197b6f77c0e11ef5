//go:build e2e

package lab

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// These tests run the commands of the manual. All its pages use the same volume,
// so they cannot run in parallel.
const (
	vm1NQN    = "nqn.2026-01.com.example:vm1"
	vm1UUID   = "6f1c2b9e-3d4a-4e57-9a60-1b2c3d4e5f60"
	vm1Device = "/dev/vg0/vm1"
	vm1URL    = "nvme+rdma://192.0.2.1/" + vm1NQN + "/uuid." + vm1UUID
	hostANQN  = "nqn.2026-01.com.example:host-a"
	hostBNQN  = "nqn.2026-01.com.example:host-b"
	nvmet     = "/sys/kernel/config/nvmet"
)

// storageServer is a terminal on the manual's storage server, and the disk that it exports.
type storageServer struct {
	*rig.Terminal
	disk *os.File
}

// newStorageServer makes vm1Device, and removes its export when the test ends.
func newStorageServer(t *testing.T) storageServer {
	t.Helper()
	rig.RequireLab(t)
	disk, err := os.OpenFile(rig.File(t, volumeSize), os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	export := rig.Checkout() + "/scripts/nvmet-export"
	t.Cleanup(func() {
		disk.Close()
		os.RemoveAll(filepath.Dir(vm1Device))
		rig.Run(t, export, "--undo", vm1NQN)
		os.Remove(nvmet + "/hosts/" + hostANQN) // The script leaves a host that has keys.
	})
	server := storageServer{rig.NewTerminal(t), disk}
	server.Type(fmt.Sprintf("mkdir %s; ln -s %s %s; ln -s %q %s", filepath.Dir(vm1Device), disk.Name(), vm1Device, export, server.Bin))
	return server
}

// exportVM1 returns a storage server that serves vm1URL to host-a and host-b.
func exportVM1(t *testing.T) storageServer {
	t.Helper()
	server := newStorageServer(t)
	server.Type(fmt.Sprintf("nvmet-export --address 192.0.2.1 --allow %s --allow %s --nqn %s --uuid %s %s", hostANQN, hostBNQN, vm1NQN, vm1UUID, vm1Device))
	return server
}

// closePorts takes the volume off the ports of one transport, which drops their controllers.
func (s storageServer) closePorts(transport rig.Transport) {
	s.Type(fmt.Sprintf(`for link in %s/ports/*/subsystems/%s; do
	port=${link%%/subsystems/*}
	[ $(<$port/addr_trtype) != %s ] || rm $link
done`, nvmet, vm1NQN, transport))
}

// reopenRDMA undoes closePorts for RDMA.
func (s storageServer) reopenRDMA() {
	s.Type("nvmet-export --address 192.0.2.1 --allow " + hostANQN + " " + vm1Device)
}

// newHypervisor returns a terminal whose sidecars have short fences, and are cheap
// to run under emulation.
func newHypervisor(t *testing.T, name string) *rig.Terminal {
	t.Helper()
	term := rig.NewHostTerminal(t, name)
	term.Type("export VHOST_BLK_RDMA_{FENCE_TIME=1s,RECONNECT_DELAY=200ms,POLL=never,QUEUE_SIZE=16}")
	return term
}

// addAddress gives the lab another of the manual's addresses, for TCP.
func addAddress(t *testing.T, address string) {
	t.Helper()
	rig.Run(t, "ip", "address", "add", address+"/32", "dev", "lo")
	t.Cleanup(func() { rig.Run(t, "ip", "address", "del", address+"/32", "dev", "lo") })
}

// wantPrinted looks for phrases in output, however its columns are spaced.
func wantPrinted(t *testing.T, output string, wants ...string) {
	t.Helper()
	words := strings.Join(strings.Fields(output), " ")
	for _, want := range wants {
		if !strings.Contains(words, want) {
			t.Fatalf("the output lacks %q:\n%s", want, output)
		}
	}
}

func waitForExit(t *testing.T, pid int) {
	t.Helper()
	rig.Eventually(t, fmt.Sprint("the exit of process ", pid), func() bool { return syscall.Kill(pid, 0) != nil })
}

// untilActive waits until I/O takes just one path, over that transport.
func untilActive(disk *faultrig.Disk, transport rig.Transport) {
	disk.Until("I/O to use "+string(transport), func(s control.Status) bool {
		var active []string
		for _, path := range s.Paths {
			if path.Active {
				active = append(active, path.Transport)
			}
		}
		return len(active) == 1 && active[0] == string(transport)
	})
}

func untilLost(disk *faultrig.Disk) {
	disk.Until("the VM to lose the volume", func(s control.Status) bool { return s.Writer.State == control.WriterLost })
}

// countingBootSector keeps a counter in memory, and writes it to sector 1 at each timer tick.
func countingBootSector() []byte {
	sector := make([]byte, 512)
	copy(sector, []byte{
		0x31, 0xc0, 0x8e, 0xd8, // xor ax,ax; mov ds,ax
		0x66, 0xff, 0x06, 0x60, 0x7c, // again: inc dword [7c60]
		0xbe, 0x40, 0x7c, 0xb8, 0x00, 0x43, 0xcd, 0x13, // write, as the packet at 7c40 says
		0xfb, 0xf4, 0xeb, 0xef, // sti; hlt; jmp again
	})
	// A disk address packet: its size, the sectors, the buffer, the first sector.
	copy(sector[0x40:], []byte{16, 0, 1, 0, 0x60, 0x7c, 0, 0, 1})
	copy(sector[510:], []byte{0x55, 0xaa})
	return sector
}

func TestMigrationGuide(t *testing.T) {
	rig.OnlyInSoak(t)
	server := exportVM1(t)
	if _, err := server.disk.Write(countingBootSector()); err != nil {
		t.Fatal(err)
	}
	var count uint32
	guestCountsOn := func() {
		t.Helper()
		want := count + 10
		rig.Eventually(t, "the guest to write", func() bool {
			sector := make([]byte, 512)
			if _, err := server.disk.ReadAt(sector, 512); err != nil {
				t.Fatal(err)
			}
			previous := count
			if count = binary.LittleEndian.Uint32(sector); count < previous {
				t.Fatalf("the guest's counter fell from %d to %d", previous, count)
			}
			return count >= want
		})
	}
	addAddress(t, "203.0.113.2")
	a, b := newHypervisor(t, "host-a"), newHypervisor(t, "host-b")
	for _, term := range []*rig.Terminal{a, b} {
		term.EmulateKVM("")
		// A gigabyte takes long to migrate under emulation.
		term.Type(`qemu-system-x86_64() { command qemu-system-x86_64 "${@/1G/16M}"; }`)
	}
	page := a.Read("docs/migration.md")

	page.RunTo("config qemu")
	source := a.Sidecar("vm1.sock")
	guestCountsOn()
	page.In(b).RunTo("-incoming")
	destination := b.Sidecar("vm1.sock")
	rig.Eventually(t, "QEMU to listen", func() bool { return rig.Run(t, "ss", "-Hltn", "src", "203.0.113.2:4444") != "" })
	page.In(a).RunTo("monitor migrate")
	page.RepeatUntil("info migrate", "completed")
	rig.Eventually(t, "the destination to write", func() bool { return destination.Status().Number("operations.write.requests") > 0 })
	wantPrinted(t, page.In(b).RunTo("status"), "VM running", "Writer holds the volume")

	pid := int(source.Status().Number("pid"))
	page.In(a).RunTo("monitor quit")
	waitForExit(t, pid)
	guestCountsOn()
	guestCountsOn() // The first may have seen only the source's writes.
	wantReserved(t, destination)
}

func TestUpgradeGuide(t *testing.T) {
	rig.OnlyInSoak(t)
	server, term := exportVM1(t), newHypervisor(t, "host-a")
	install := func(binary string) { term.Type(fmt.Sprintf("ln -sf %s %s/vhost-blk-rdma", binary, term.Bin)) }
	install(rig.ReleasedBinary(t))
	term.Type(fmt.Sprintf(`printf '%%s\n' 'socket-path = vm1.sock' 'target = nvme+rdma://192.0.2.1/%s/1' > vm1.conf
vhost-blk-rdma --config vm1.conf &`, vm1NQN))
	disk := faultrig.Attach(t, term.Sidecar("vm1.sock"))
	load := disk.StartLoad(handoverLoad)
	wantServedBy := func(binary string) {
		t.Helper()
		term.Sidecar("vm1.sock")
		load.Advance(100)
		rig.Run(t, "cmp", binary, fmt.Sprintf("/proc/%d/exe", disk.Now().PID))
	}
	page := term.Read("docs/upgrade.md")

	page.RunTo("previous/")
	install(rig.Binary(t))
	page.RunTo("kill")
	wantServedBy(rig.Binary(t))
	wantPrinted(t, page.RunTo("healthy"), `"healthy": true`, `"vm": "running"`)
	page.RunTo("previous/vhost-blk-rdma")
	wantServedBy(rig.ReleasedBinary(t))
	load.Finish(server.disk)
}

func TestKeyRotationGuide(t *testing.T) {
	rig.OnlyInSoak(t)
	server, term := exportVM1(t), newHypervisor(t, "host-a")
	copyKeys := func() { server.Type("cp " + term.Dir + "/*.key .") }
	page := term.Read("docs/key-rotation.md")

	page.RunTo("gen-dhchap-key")
	copyKeys()
	page.In(server.Terminal).RunTo("dhchap_ctrl_key")
	page.In(term).RunTo("--config")
	disk := faultrig.Attach(t, term.Sidecar("vm1.sock"))
	load := disk.StartLoad(handoverLoad)
	term.Type("cp host.key old.key")

	page.RunTo("--reload")
	copyKeys()
	page.In(server.Terminal).RunTo("dhchap_key")
	wantPrinted(t, page.In(term).RunTo("volume status"), "on host host-a")
	wantPrinted(t, term.Type("vhost-blk-rdma volume status --target $url --dhchap-secret-file old.key || true"), "refused the host's secret")

	// Only a new connection uses the new key.
	server.closePorts(rig.RDMA)
	server.reopenRDMA()
	disk.Until("a reconnect", func(s control.Status) bool { return s.Reconnects > 0 })
	load.Advance(100)
	load.Finish(server.disk)
}

func TestHostRebootGuide(t *testing.T) {
	rig.OnlyInSoak(t)
	server, term := exportVM1(t), newHypervisor(t, "host-a")
	t.Cleanup(func() { os.RemoveAll("/var/lib/vhost-blk-rdma") })
	// To a sidecar, a reboot is a new boot ID, and the loss of all but its state file.
	reboot := func() {
		term.Type(`rm -f vm1.sock* /dev/shm/*
id=$(mktemp -p .); cat /proc/sys/kernel/random/uuid > $id; mount --bind $id /proc/sys/kernel/random/boot_id`)
	}
	bootVM := func() *faultrig.Disk { return faultrig.Attach(t, term.Sidecar("vm1.sock")) }
	page := term.Read("docs/host-reboot.md")

	page.RunTo("state-dir")
	disk := bootVM()
	disk.Write(1, 'a')
	disk.Must(disk.VM.Stop())
	disk.Must(disk.VM.Close())
	wantPrinted(t, page.RunTo("kill"), "Reserved by nobody")
	reboot()
	page.RunTo("--config")
	disk = bootVM()
	disk.Expect(1, 'a')
	disk.Write(1, 'b')

	pid := disk.Now().PID
	disk.Must(syscall.Kill(pid, syscall.SIGKILL))
	waitForExit(t, pid)
	disk.VM.Close()
	reboot()
	wantPrinted(t, page.RunTo("volume status"), fmt.Sprintf("Reserved by sidecar process %d on host host-a", pid))
	page.RunTo("--config")
	disk = bootVM()
	disk.Expect(1, 'b')
	if state := term.Type("cat /var/lib/vhost-blk-rdma/vm1.state"); strings.Contains(state, "took_over") {
		t.Errorf("the sidecar did not know the reservation for its own: %s", state)
	}

	load := disk.StartLoad(handoverLoad)
	server.Type("nvmet-export --undo " + vm1NQN)
	page.In(server.Terminal).RunTo("nvmet-export")
	load.Advance(100)
	wantPrinted(t, page.In(term).RunTo("status"), "vm1: live", "holds the volume")
	load.Finish(server.disk)
}

func TestFailoverGuide(t *testing.T) {
	rig.OnlyInSoak(t)
	addAddress(t, "198.51.100.1")
	addAddress(t, "198.51.100.2")
	server := exportVM1(t)
	a, b := newHypervisor(t, "host-a"), newHypervisor(t, "host-b")
	page := server.Read("docs/failover.md")

	page.RunTo("nvmet-export")
	page.In(a).RunTo("--socket-path")
	disk := faultrig.Attach(t, a.Sidecar("vm1.sock"))
	disk.UntilLive(2)
	load := disk.StartLoad(handoverLoad)
	untilActive(disk, rig.RDMA)

	server.closePorts(rig.RDMA)
	untilActive(disk, rig.TCP)
	load.Advance(100)
	wantPrinted(t, page.RunToExit("status", 3), "vm1: degraded", "192.0.2.1:4420 is down")
	server.reopenRDMA()
	untilActive(disk, rig.RDMA)

	server.Type("nvmet-export --address 198.51.100.2 --transport tcp --allow " + hostANQN + " " + vm1Device)
	page.RunTo("--add-path")
	disk.UntilLive(3)
	page.RunTo("--remove-path")
	if paths := disk.UntilLive(2).Paths; len(paths) != 2 || paths[1].Address != "198.51.100.2:4420" {
		t.Errorf("the paths are %+v", paths)
	}
	load.Finish(server.disk)

	disk.Write(1, 'a')
	pid := disk.Now().PID
	disk.Must(syscall.Kill(pid, syscall.SIGSTOP)) // host-a hangs
	wantPrinted(t, page.In(b).RunTo("volume status"), "Protection a reservation", "on host host-a")
	page.RunTo("--socket-path")
	successor := faultrig.Attach(t, b.Sidecar("vm1.sock"))
	successor.Expect(1, 'a')
	successor.Write(1, 'b')
	disk.Must(syscall.Kill(pid, syscall.SIGCONT))
	untilLost(disk)
	successor.Expect(1, 'b')
}

func TestStoragePage(t *testing.T) {
	server, term := newStorageServer(t), newHypervisor(t, "host-a")
	url := strings.Replace(vm1URL, "192.0.2.1", "192.0.2.1:4420", 1)
	page := server.Read("docs/storage.md")

	wantPrinted(t, page.RunTo("nvmet-export"), url)
	wantPrinted(t, page.In(term).RunTo("discover --by-id"), url)
	// Only a referral can tell the sidecar of this second path.
	port := server.Type("echo -n " + nvmet + "/ports/*/subsystems/" + vm1NQN)
	referral := filepath.Join(port, "../../referrals/tcp")
	t.Cleanup(func() { os.Remove(referral) })
	server.Type(fmt.Sprintf(`nvmet-export --address 192.0.2.1 --transport tcp --allow %s %s
mkdir %s; cd %[3]s
echo tcp > addr_trtype; echo ipv4 > addr_adrfam; echo 192.0.2.1 > addr_traddr; echo 4420 > addr_trsvcid; echo 1 > enable`, hostANQN, vm1Device, referral))
	page.RunTo("--discover")
	disk := faultrig.Attach(t, term.Sidecar("vm1.sock"))
	disk.UntilLive(2)
	disk.Write(0, 'a')
	got := make([]byte, faultrig.Block)
	if _, err := server.disk.ReadAt(got, 0); err != nil || !bytes.Equal(got, faultrig.Filled('a')) {
		t.Errorf("the exported disk starts with %q (%v)", got[:8], err)
	}
}

func TestOwnershipPage(t *testing.T) {
	rig.OnlyInSoak(t)
	exportVM1(t)
	a, b := newHypervisor(t, "host-a"), newHypervisor(t, "host-b")
	a.Type("vhost-blk-rdma --socket-path vm1.sock --target " + vm1URL + " &")
	disk := faultrig.Attach(t, a.Sidecar("vm1.sock"))
	disk.Write(1, 'a')
	const holder = "vhost-blk-rdma volume status --target $url --json | jq -c '[.registrants[] | select(.holder).role]'"
	page := b.Read("docs/ownership.md")

	wantPrinted(t, page.RunTo("volume status"), "on host host-a")
	page.RunTo("volume take")
	wantPrinted(t, b.Type(holder), `["grant"]`)
	untilLost(disk)
	page.RunTo("volume release")
	wantPrinted(t, b.Type(holder), "[]")
}
