//go:build e2e

package host

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestSeveralDisksGuideAndAPIPage(t *testing.T) {
	term := newTerminal(t)
	// Other tests' disks may be named vm1 too, and this folder is searched first.
	term.Type("export XDG_RUNTIME_DIR=$PWD; mkdir vhost-blk-rdma; cd vhost-blk-rdma")
	agent := bootsTestGuest(t, term)
	serving := func(name string) fileDisk {
		return fileDisk{term.Sidecar("vhost-blk-rdma/vm1-" + name + ".sock"), filepath.Join(term.Dir, "vhost-blk-rdma", name+".img")}
	}
	wantIn := func(out string, patterns ...string) {
		t.Helper()
		for _, pattern := range patterns {
			if !regexp.MustCompile(pattern).MatchString(out) {
				t.Errorf("this lacks %s:\n%s", pattern, out)
			}
		}
	}
	guide := term.Read("docs/several-disks.md")

	guide.RunTo("vm1.conf &")
	root, data := serving("root"), serving("data")
	guide.RunTo("config qemu")
	guest := rig.DialAgent(t, agent)
	guest.WaitReady()
	root.wantOn(t, guest, "vda", 1)
	data.wantOn(t, guest, "vdb", 2)
	wantIn(guide.RunTo("status vm1"), `vm1/root +live +running`, `vm1/data +live +running`)
	if a, b := root.Status().Number("limits.write-iops.rate"), data.Status().Number("limits.write-iops.rate"); a != 20000 || b != 5000 {
		t.Errorf("the limits are %d and %d", a, b)
	}

	guide.RunTo("disk add")
	logs := serving("logs")
	logs.wantOn(t, guest, "vdc", 3)
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", root.Status().Number("pid")))
	if n := strings.Count(string(maps), "memory-backend-memfd"); err != nil || n == 0 || n > 2 {
		t.Errorf("three disks have %d mappings of the guest's two regions; %v", n, err)
	}
	wantIn(guide.RunTo("disk list"), `write-iops 500`, `logs +live +running +api +yes`)
	guide.RunTo("disk remove")
	wantIn(guest.Shell("ls /sys/block | grep vd"), `^vda\s+vdb\s*$`)

	api := term.Read("docs/api.md")
	wantIn(api.RunTo("PUT"), `"socket":"[^"]*/vm1-scratch.sock"`, `"read_only":true`)
	wantIn(api.RunTo("PATCH"), `"iops":\{"rate":500`)
	api.RunTo("DELETE")
	api.RunTo("disk events")
	wantIn(term.Type(`until [ "$(grep -c . events.jsonl)" = 2 ]; do sleep 0.1; done; cat events.jsonl`), `"type":"state","disk":"data"`)
	// vm1.changes still names the volumes that the VM is using.
	if out := term.Type("echo vm1-logs* vm1-scratch* vm1.permanent*; cat vm1.changes"); strings.Count(out, "*") != 3 ||
		strings.Contains(out, "vm1-logs.sock") || strings.Contains(out, "vm1-scratch.sock") || strings.Contains(out, "null:") {
		t.Errorf("files are left: %s", out)
	}
}
