package hook

import (
	"context"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

const (
	awkwardDomain = `-vm "1" <a> &amp; 'b'`
	domainXML     = `<domain><metadata><v:sidecar xmlns:v="` + qemu.MetadataNamespace + `" name="vm"/></metadata></domain>`
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %q", err, text)
	}
}

// script writes a program that records its arguments and then runs body.
func script(t *testing.T, path, body string) (calls func() string) {
	t.Helper()
	check(t, os.WriteFile(path, []byte("#!/bin/sh\necho \"$*\" >>\"$0.log\"\n"+body+"\n"), 0o755))
	return func() string {
		log, _ := os.ReadFile(path + ".log")
		_ = os.Remove(path + ".log")
		return string(log)
	}
}

type testHost struct {
	Host
	routes *http.ServeMux // of the sidecar "vm"
}

// newHost has a systemctl that runs body, and a journal with one line.
func newHost(t *testing.T, body string) (h testHost, calls func() string) {
	t.Helper()
	bin := t.TempDir()
	t.Setenv("PATH", bin)
	script(t, bin+"/journalctl", "echo 'vhost-blk-rdma: the cause'")
	h.Host = Host{Dir: t.TempDir(), PIDDir: "/pids"}
	h.routes = serveAPI(t, h.Host)
	return h, script(t, bin+"/systemctl", body)
}

func run(t *testing.T, h testHost, domain, operation, text string) error {
	return h.Run(t.Context(), domain, operation, func() (string, error) { return text, nil })
}

func wantEmpty(t *testing.T, h testHost) {
	t.Helper()
	if left, _ := filepath.Glob(h.Dir + "/*.*"); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}

const stops = `stop --job-mode=ignore-dependencies vhost-blk-rdma-vm@vm
stop --job-mode=ignore-dependencies vhost-blk-rdma-vm-user@vm
reset-failed vhost-blk-rdma-vm@vm vhost-blk-rdma-vm-user@vm
`

func TestReleaseStopsWhatPrepareStarted(t *testing.T) {
	h, calls := newHost(t, "")
	check(t, run(t, h, awkwardDomain, "prepare", domainXML))
	if link, _ := os.Readlink(h.Dir + "/vm.pid"); link != "/pids/-vm &quot;1&quot; &lt;a&gt; &amp;amp; &apos;b&apos;.pid" {
		t.Errorf("the claim leads to %q", link)
	}
	check(t, run(t, h, awkwardDomain, "release", "<domain>the metadata is gone</domain>"))
	if got := calls(); got != "start vhost-blk-rdma-vm@vm\n"+stops {
		t.Errorf("systemctl was told:\n%s", got)
	}
	wantEmpty(t, h)
}

func TestACloneLeavesTheOriginalsSidecarAlone(t *testing.T) {
	h, calls := newHost(t, "")
	check(t, run(t, h, "original", "prepare", domainXML))
	calls()
	wantError(t, run(t, h, "clone", "prepare", domainXML), `already serves the domain "original"`)
	check(t, run(t, h, "clone", "release", domainXML))
	if got := calls(); got != "" || h.claimant("vm") != "original" {
		t.Errorf("the name is now %q's, and systemctl was told:\n%s", h.claimant("vm"), got)
	}
}

func TestPrepareReplacesASidecarThatWasNeverReleased(t *testing.T) {
	h, calls := newHost(t, "")
	check(t, run(t, h, "guest", "prepare", domainXML))
	calls()
	check(t, run(t, h, "guest", "prepare", domainXML))
	if got := calls(); got != stops+"start vhost-blk-rdma-vm@vm\n" {
		t.Errorf("systemctl was told:\n%s", got)
	}
}

func TestAFailedStartGivesItsCauseAndLeavesNothing(t *testing.T) {
	h, calls := newHost(t, `[ "$1" != start ]`)
	wantError(t, run(t, h, "guest", "prepare", domainXML), "vhost-blk-rdma-vm@vm did not start: the cause")
	if got := calls(); !strings.HasSuffix(got, stops) {
		t.Errorf("systemctl was told:\n%s", got)
	}
	wantEmpty(t, h)
}

func TestASidecarThatDoesNotStopKeepsItsName(t *testing.T) {
	h, _ := newHost(t, `[ "$1" != stop ] || { echo no bus >&2; exit 1; }`)
	check(t, run(t, h, "guest", "prepare", domainXML))
	wantError(t, run(t, h, "guest", "release", ""), "no bus")
	if h.claimant("vm") != "guest" {
		t.Error("the name was given up")
	}
}

func TestOtherDomainsAndOperationsAreLeftAlone(t *testing.T) {
	h, calls := newHost(t, "exit 1")
	for _, operation := range []string{"prepare", "start", "release"} {
		check(t, run(t, h, "guest", operation, "<domain><metadata><o:sidecar xmlns:o='urn:other'/></metadata></domain>"))
	}
	for _, operation := range []string{"reconnect", "migrate", "restore", "started", "stopped", "attach", "future"} {
		check(t, run(t, h, "guest", operation, "not XML"))
	}
	if got := calls(); got != "" {
		t.Errorf("systemctl was told:\n%s", got)
	}
	wantEmpty(t, h)
}

func TestOneCommandAtATimeChangesADomainsDisks(t *testing.T) {
	h, _ := newHost(t, "")
	check(t, h.claim("vm", "guest"))
	_, err := h.lock(t.Context(), "vm", "other")
	wantError(t, err, "has not started the sidecar vm")

	unlock, err := h.lock(t.Context(), "vm", "guest")
	check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err = h.lock(ctx, "vm", "guest")
	wantError(t, err, "another command")
	unlock()
	unlock, err = h.lock(ctx, "vm", "guest")
	check(t, err)
	unlock()
}

// libvirt kills a domain whose "reconnect" fails, and takes what "migrate" prints as XML.
func TestTheInstalledScriptRunsTheProgramOnlyWhereItHasWork(t *testing.T) {
	bin := t.TempDir()
	calls := script(t, bin+"/vhost-blk-rdma", `cat >>"$0.log"; exit 1`)
	template, err := os.ReadFile("../../packaging/libvirt-hook.in")
	check(t, err)
	hook := filepath.Join(bin, "hook")
	check(t, os.WriteFile(hook, []byte(strings.ReplaceAll(string(template), "@BINDIR@", bin)), 0o755))

	for _, c := range []struct {
		operation, input string
		runs             bool
	}{
		{"prepare", domainXML, true},
		{"start", domainXML, true},
		{"prepare", "<source path='" + qemu.Sidecar{Name: "vm"}.Socket("a") + "'/>", true},
		{"release", "<domain/>", true},
		{"prepare", "<domain/>", false},
		{"reconnect", domainXML, false},
		{"migrate", domainXML, false},
	} {
		cmd := exec.Command(hook, awkwardDomain, c.operation, "begin", "-")
		cmd.Stdin = strings.NewReader(c.input + "\n")
		out, err := cmd.Output()
		want := ""
		if c.runs {
			want = "hook -- " + awkwardDomain + " " + c.operation + " begin -\n" + c.input + "\n"
		}
		if got := calls(); got != want || (err != nil) != c.runs || len(out) > 0 {
			t.Errorf("%s on %s: the program got %q, and the hook printed %q (%v)", c.operation, c.input, got, out, err)
		}
	}
}
