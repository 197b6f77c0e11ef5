//go:build e2e

package lab

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/doctor"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// doctorReport runs doctor behind a prefix, and checks its exit code against its report.
func doctorReport(t *testing.T, prefix []string, args ...string) doctor.Report {
	t.Helper()
	argv := append(append(prefix, rig.Binary(t), "doctor", "--json"), args...)
	result := rig.Try(t, argv[0], argv[1:]...)
	var report doctor.Report
	if err := json.Unmarshal([]byte(result.Stdout), &report); err != nil || (result.Code == 0) != report.OK {
		t.Fatalf("%v: %+v", err, result)
	}
	return report
}

func wantFinding(t *testing.T, r doctor.Report, subject, name string, level doctor.Level, text string) doctor.Finding {
	t.Helper()
	for _, f := range r.Findings {
		if f.Subject == subject && f.Name == name && f.Level == level && strings.Contains(f.Detail+f.Cure, text) {
			return f
		}
	}
	t.Fatalf("no %s finding on %s, %s, with %q in:\n%v", level, subject, name, text, r)
	return doctor.Finding{}
}

func TestDoctorDescribesTheDeviceAndTheTarget(t *testing.T) {
	rig.RequireLab(t)
	target := rig.NewTarget(t, rig.NamespaceOptions{BlockSize: 4096})
	r := doctorReport(t, nil, target.URL)
	t.Logf("\n%v", r)
	if !r.OK {
		t.Error("a check failed")
	}
	device := "device " + rig.FabricDevice()
	wantFinding(t, r, device, "port 1 link", doctor.OK, "fabric0")
	wantFinding(t, r, device, "port 1 MTU", doctor.OK, "4096")
	wantFinding(t, r, device, "mode direct", doctor.OK, "works")
	wantFinding(t, r, device, "mode bounce", doctor.OK, "works")
	wantFinding(t, r, device, "max MRs", doctor.OK, "a sidecar takes at most")
	wantFinding(t, r, device, "max work requests", doctor.OK, "")
	wantFinding(t, r, device, "max SGEs", doctor.OK, "")
	wantFinding(t, r, device, "list keys", doctor.Info, "only mlx5")
	if rig.Provider() == rig.SoftIWARP {
		wantFinding(t, r, device, "adapter", doctor.Info, "iWARP")
		wantFinding(t, r, device, "memory windows", doctor.Info, "unsupported")
	} else {
		wantFinding(t, r, device, "port 1 GIDs", doctor.Info, "192.0.2.1")
		wantFinding(t, r, device, "memory windows", doctor.OK, "works")
	}
	subject := r.Findings[len(r.Findings)-1].Subject
	wantFinding(t, r, subject, "I/O queue", doctor.OK, "")
	wantFinding(t, r, subject, "block size", doctor.Info, "--logical-block-size 512")
}

func TestDoctorNamesWhatIsWrong(t *testing.T) {
	rig.RequireLab(t)
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	target.AllowHost("nqn.2026-01.org.example:other", rig.Auth{})
	rig.Fabric(t).SetMTU(1500)
	asUser := func(limit string) []string {
		return []string{"prlimit", "--memlock=" + limit, "setpriv", "--reuid=lab", "--regid=lab", "--clear-groups"}
	}
	r := doctorReport(t, asUser("8388608"), "--memory", "1G", "--target", target.URL)
	t.Logf("\n%v", r)
	if rig.Provider() == rig.SoftRoCE { // TCP fits iWARP to any MTU
		wantFinding(t, r, "device "+rig.FabricDevice(), "port 1 MTU", doctor.Info, "ip link set fabric0 mtu 4200")
	}
	wantFinding(t, r, r.Findings[len(r.Findings)-1].Subject, "admission", doctor.Failure, "")
	cure := wantFinding(t, r, "host", "locked memory", doctor.Warning, "LimitMEMLOCK=").Cure

	limit := regexp.MustCompile(`--memlock=(\d+)`).FindStringSubmatch(cure)[1]
	wantFinding(t, doctorReport(t, asUser(limit), "--memory", "1G"), "host", "locked memory", doctor.OK, "")
}
