package main

import (
	"context"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/qualify"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func scratchVolume(t *testing.T) (_ *faketarget.Server, url string) {
	subsystem := faketarget.New("nqn.2026-01.example:scratch")
	subsystem.AddNamespace(faketarget.Namespace{Size: 2 << 20, UUID: [16]byte{1}, Reservations: true})
	server := faketarget.Serve(t, subsystem, faketarget.Framing{})
	return server, server.Listen().URL()
}

func TestQualifyRefusesMistakes(t *testing.T) {
	_, url := scratchVolume(t)
	for line, want := range map[string]string{
		"":                                   "name a scratch volume",
		"URL --target URL":                   "one path at a time",
		"null:1G":                            "uses no adapter",
		"URL --force":                        "without --overwrite",
		"URL --duration 0":                   "above zero",
		"URL --reg-modes fast":               "not a registration mode",
		"URL --report DIR":                   "a folder",
		"URL --report DIR/none/report.json":  "no such file",
		"URL?secret=DHHC-1:00:c2Vj/cmV0:":    "--dhchap-secret-file",
		"URL --hostnqn DHHC-1:00:c2Vj/cmV0:": "--dhchap-secret-file",
	} {
		args := strings.Fields(strings.NewReplacer("URL", url, "DIR", t.TempDir()).Replace("qualify --lock-dir DIR " + line))
		if err := run(t.Context(), args); !usage.Is(err) || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "c2Vj") {
			t.Errorf("%s: got %v, want %s", line, err, want)
		}
	}
}

func TestQualifyReportsAFailureButNoInterruption(t *testing.T) {
	server, url := scratchVolume(t)
	file := t.TempDir() + "/report.json"
	args := []string{"qualify", "--target", url, "--overwrite", "--duration", "10ms", "--lock-dir", t.TempDir(), "--report", file}

	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	server.Intercept(func(c *faketarget.Call) bool {
		if c.IsIO(nvmespec.IOWrite) {
			interrupt()
		}
		return false
	})
	err := run(ctx, args)
	if _, missing := os.Stat(file); err == nil || err.Error() != "interrupted" || missing == nil {
		t.Fatalf("got %v, and of the report %v", err, missing)
	}

	server.Intercept(func(c *faketarget.Call) bool {
		lost := c.IsIO(nvmespec.IOWrite)
		if lost {
			c.Fail(nvmespec.StatusOK)
		}
		return lost
	})
	failure := run(t.Context(), args)
	text, err := os.ReadFile(file)
	must(t, err)
	var report qualify.Report
	must(t, json.Unmarshal(text, &report))
	if failure == nil || usage.Is(failure) || report.OK || report.Error != failure.Error() || !strings.Contains(report.Error, "data corruption") {
		t.Errorf("got %v, and %s", failure, text)
	}
}
