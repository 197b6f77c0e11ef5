//go:build e2e

package lab

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

const exportHost = "nqn.2026-01.test.lab:hypervisor"

func exportScript() string { return filepath.Join(rig.Checkout(), "scripts/nvmet-export") }

// exportDisk returns the URL.
func exportDisk(t *testing.T, args ...string) string {
	t.Helper()
	return strings.TrimSpace(rig.Run(t, exportScript(), args...))
}

// wantNothingLeft checks, when the test ends, that the target and the loop
// devices are as they are now.
func wantNothingLeft(t *testing.T) {
	rig.RequireLab(t)
	list := func() string {
		nodes, _ := filepath.Glob("/sys/kernel/config/nvmet/*/*")
		loops, _ := filepath.Glob("/sys/block/*/loop")
		return strings.Join(append(nodes, loops...), " ")
	}
	before := list()
	t.Cleanup(func() {
		if after := list(); after != before {
			t.Errorf("before: %s\nafter: %s", before, after)
		}
	})
}

func TestExportServesAFileAndKeepsItsIdentity(t *testing.T) {
	wantNothingLeft(t)
	file := filepath.Join(rig.Dir(t), "my disk, 'one'.raw")
	create := func() { rig.Run(t, "truncate", "-s", "8M", file) }
	create()
	args := []string{file, "--address", "storage", "--allow", exportHost}
	url := exportDisk(t, args...)
	overTCP := exportDisk(t, file, "--address=["+rig.IPv6+"]", "--transport", "TCP", "--allow", " "+exportHost+"\r\n")
	rig.NewSidecar(t, "--target", url).WantRefusal(1, "allow")

	sidecar := rig.StartSidecar(t, "--target", url, "--target", overTCP, "--hostnqn", exportHost, "--reconnect-delay", "200ms")
	if size := sidecar.Status().Number("disk.block_size"); size != 512 {
		t.Errorf("blocks have %d bytes", size)
	}
	exportDisk(t, "--undo", file)
	if again := exportDisk(t, args...); again != url {
		t.Errorf("the URL changed from %s to %s", url, again)
	}
	rig.QemuIO(t, sidecar.Socket, "write -P 7 512 512")
	sidecar.Stop()
	if data, _ := os.ReadFile(file); !bytes.Equal(data[512:1024], bytes.Repeat([]byte{7}, 512)) {
		t.Error("the write is not in the file")
	}

	exportDisk(t, "--undo", strings.Split(url, "/")[3])
	os.Remove(file)
	create()
	if exportDisk(t, args...) == url {
		t.Error("a new file in the old one's place has the same identity")
	}
	exportDisk(t, "--undo", file)
}

func TestExportTurnsReservationsOnAndPrintsTheUUID(t *testing.T) {
	wantNothingLeft(t)
	const nqn, id = "nqn.2026-01.test.lab:by-id", "0b5e7a52-6f0c-4c1d-9d3e-5a1f2b3c4d5e"
	file := rig.File(t, 8<<20)
	args := []string{file, "--address", "storage", "--allow-any", "--by-id"}
	first := rig.Try(t, exportScript(), append(args, "--nqn", nqn, "--uuid", id)...)
	t.Cleanup(func() { exportDisk(t, "--undo", file) })
	if want := "nvme+rdma://192.0.2.1:4420/" + nqn + "/uuid." + id + "\n"; first.Stdout != want || first.Stderr != "" {
		t.Fatalf("want only %q, got %+v", want, first)
	}
	namespace := "/sys/kernel/config/nvmet/subsystems/" + nqn + "/namespaces/1"
	if got := rig.Run(t, "cat", namespace+"/resv_enable"); got != "1\n" {
		t.Errorf("resv_enable is %q", got)
	}

	// The loop device would go away if nothing held it open.
	rig.Run(t, "sh", "-ec", "cd "+namespace+"; exec 3<$(cat device_path); echo 0 >enable; echo 0 >resv_enable; echo 1 >enable")
	if again := rig.Try(t, exportScript(), args...); again.Stdout != first.Stdout || !strings.Contains(again.Stderr, "without reservations") {
		t.Errorf("want the same URL and a warning for an export without reservations, got %+v", again)
	}
}

func TestExportRefusesAndLeavesNothing(t *testing.T) {
	wantNothingLeft(t)
	file, mounted, qcow := rig.File(t, 8<<20), rig.File(t, 8<<20), rig.File(t, 1<<20)
	rig.Run(t, "mkfs.ext4", "-q", mounted)
	rig.Run(t, "mount", "-o", "loop", mounted, "/mnt")
	defer rig.Run(t, "umount", "/mnt")
	if err := os.WriteFile(qcow, append([]byte("QFI\xfb"), make([]byte, 8192)...), 0o600); err != nil {
		t.Fatal(err)
	}
	for text, args := range map[string][]string{
		"--allow-any":   {file, "--address", "storage"},
		"takes an NQN":  {file, "--address", "storage", "--allow", "nqn.a/../b"},
		"no file":       {file + "x", "--address", "storage", "--allow-any"},
		"cannot listen": {file, "--address", "198.51.100.1", "--allow", exportHost},
		"unmount it":    {mounted, "--address", "storage", "--allow-any"},
		"qemu-img":      {qcow, "--address", "storage", "--allow-any"},
		"not exported":  {"--undo", file},
	} {
		if r := rig.Try(t, exportScript(), args...); r.Code == 0 || r.Stdout != "" || !strings.Contains(r.Stderr, text) {
			t.Errorf("%q: want a refusal that says %q, got %+v", args, text, r)
		}
	}
}
