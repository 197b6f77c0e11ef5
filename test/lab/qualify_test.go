//go:build e2e

package lab

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/qualify"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The quick form runs only the guide's last qualify, on the default settings.
func TestHardwareGuide(t *testing.T) {
	rig.RequireLab(t)
	size := int64(rig.Count(2<<20, 4<<20))
	target := rig.NewTarget(t, rig.NamespaceOptions{Size: size})
	before := make([]byte, size)
	rand.Read(before)
	target.Namespace.Write(0, before)

	// The reader's names become the lab's, whose interfaces have no DCB.
	term := rig.NewTerminal(t)
	term.Provide("dcb", "")
	term.Provide("vhost-blk-rdma", fmt.Sprintf(`for word; do shift; case $word in nvme+rdma:*) word=%s; esac; set -- "$@" "$word"; done
[ "$1" != qualify ] || set -- "$@" $shorter
exec %s "$@"`, target.URL, rig.Binary(t)))
	term.Type(`ip() { command ip "${@/eth2/fabric0}"; }`)

	page := term.Read("docs/hardware.md")
	if rig.Soak() {
		wantPrinted(t, page.RunTo("doctor --memory"), "locked memory", "port 1 MTU", "max MRs", "max windows", "max work requests", "max SGEs", "list keys")
		wantPrinted(t, page.RunTo("doctor --tos"), "ok I/O queue", "No failures")
		wantPrinted(t, page.RunTo("qualify"), "Verifying 12 of 12", "Passed, for reads only.")
		if !bytes.Equal(target.Namespace.Read(0, size), before) {
			t.Fatal("the volume has changed without --overwrite")
		}
	} else {
		page.Skip("doctor --memory")
		page.RunTo("dcb")
		page.Skip("doctor --tos")
		page.Skip("qualify")
		// Neither provider has that mode, so its case is ruled out at no cost.
		term.Type("url=" + target.URL + "; export shorter='--reg-modes implicit-odp --duration 20ms --fence-time 200ms'")
	}

	output := page.RunTo("--overwrite")
	t.Log(output)
	wantPrinted(t, output, "Verifying 1 of", "Measuring 1 of", "128 KiB scattered writes", "Passed.")
	if after := target.Namespace.Read(0, size); bytes.Equal(after, before) || !bytes.Equal(after[:1<<20], before[:1<<20]) {
		t.Error("--overwrite must change the volume, and spare its first MiB")
	}
	checkQualifyReport(t, filepath.Join(term.Dir, "report.json"))
	wantPrinted(t, page.RunTo("jq"), "passed")
}

func checkQualifyReport(t *testing.T, file string) {
	var r qualify.Report
	text, err := os.ReadFile(file)
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	if err != nil || !r.OK || r.TrafficClass != 106 || len(r.Cases) != rig.Count(2, 12) || len(r.Measurements) < 6 {
		t.Fatalf("%v: %s", err, text)
	}
	roce := rig.Provider() == rig.SoftRoCE
	for _, c := range r.Cases {
		has := func(flag string) bool { return strings.Contains(c.Settings, flag) }
		odp := has("--reg-modes odp")
		if has("implicit-odp") || !roce && (odp || has("--protect window")) {
			if c.Result != qualify.RuledOut || !strings.HasPrefix(c.Detail, "unsupported") {
				t.Errorf("the device lacks that, but got %+v", c)
			}
		} else if c.Result != qualify.Passed || c.Reconnects == 0 || c.BytesWritten == 0 || c.BytesChecked == 0 ||
			has("--copy avoid") && c.BytesZeroCopy == 0 || odp != strings.HasPrefix(c.Detail, "broken") {
			t.Errorf("got %+v", c)
		}
	}
	for _, m := range r.Measurements {
		if x := m.Result; x.IOPS == 0 || x.Latency.P50 == 0 || x.BackendPerRequest == 0 {
			t.Errorf("got %+v", m)
		}
	}
	if advice := strings.Join(r.Recommendations, "\n"); strings.Contains(advice, "on-demand paging is broken") != roce {
		t.Errorf("on %s, it recommends:\n%s", rig.Provider(), advice)
	}
}
