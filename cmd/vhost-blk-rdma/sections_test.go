package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/servetest"
)

func TestSectionsLieOverTheDefaults(t *testing.T) {
	s := newSidecar(t, "iops = 9\nread-only\n"+oneDisk+"[disk b]\ntarget = null:2G\niops = 4\nread-only = no\nsocket-path = DIR/other.sock\n")
	s.args = append(s.args, "--iops", "6")
	s.start()
	s.want("a:live:6 b:live:4")
	if a, b := s.disk("a"), s.disk("b"); !a.Status.Disk.ReadOnly || b.Status.Disk.ReadOnly || b.Status.Disk.Size != 2<<30 || b.Socket != s.dir+"/other.sock" {
		t.Errorf("got %+v and %+v", a, b)
	}
	host := control.Host{Folders: []string{s.dir}, Proc: t.TempDir()}
	for name, want := range map[string]string{"vm": "vm.api", "vm.sock": "vm.api", "vm/b": "other.sock", "b": "other.sock", "other": "other.sock", "vm-a": "vm-a.sock"} {
		if got, err := host.Resolve(name); err != nil || got != s.dir+"/"+want {
			t.Errorf("%s resolves to %s, %v", name, got, err)
		}
	}
	for _, names := range [][]string{nil, {"vm"}} {
		var out strings.Builder
		must(t, showStatus(t.Context(), &out, host, names, false))
		if lines := strings.Split(out.String(), "\n"); len(lines) != 4 || !strings.Contains(out.String(), "\nvm/a ") || !strings.Contains(out.String(), "\nvm/b ") {
			t.Errorf("status %s:\n%s", names, &out)
		}
	}
}

func TestADiskThatCannotStartHoldsUpNoOther(t *testing.T) {
	for section, want := range map[string]string{
		"[disk b]\ntagret = null:1G":                                "vm.conf:2: unknown key",
		"[disk b]\ntarget = \"null:1G":                              "vm.conf:2: the closing",
		"[disk b]\nserial = x":                                      "vm.conf:1: name a disk",
		"[disk b]\ntarget = null:1G\nreg-modes = bounce":            "above the first section",
		"[disk b]\ntarget = null:1G\n[disk b]\ntarget = null:2G":    "another section at",
		"[disk b]\ntarget = null:1G\nsocket-path = DIR/none/b.sock": "create the directory",
		"[disk b]\ntarget = " + deadURL + "\nsocket-path = DIR/x/d\n[disk c]\ntarget = " + deadURL + "\nsocket-path = DIR/y/d": "the same state file",
		"[disk b]\nblk-file = DIR/absent": "absent",
		"[disk b]\ntarget = " + deadURL:   "connection refused",
		"[b]\ntarget = null:1G":           "write [disk NAME]",
		"[disk ../b]\ntarget = null:1G":   "not a name",
		"[disk b]\ntarget = null:1G\nsocket-path = DIR/x\n[disk c]\ntarget = null:1G\nsocket-path = DIR/x": "the same socket",
	} {
		s := startSidecar(t, section+"\n"+oneDisk)
		must(t, servetest.Attach(t, s.dir+"/vm-a.sock").Flush())
		disks, err := s.client().Disks(t.Context())
		must(t, err)
		for _, d := range disks[:len(disks)-1] {
			if d.Status.Health() != control.Down || !strings.Contains(d.Status.StartError, want) {
				t.Errorf("%q: %s is %s: %s", section, d.Name, d.Status.State, d.Status.StartError)
			}
		}
		host := control.Host{Folders: []string{s.dir}, Proc: t.TempDir()}
		if err := showStatus(t.Context(), io.Discard, host, nil, false); !errors.Is(err, exitCode(1)) || len(disks) < 2 {
			t.Errorf("%q: with %d disks, status ends with %v", section, len(disks), err)
		}
		s.stop()
	}
}

func TestAFileThatServesNothingIsWrongUsage(t *testing.T) {
	for settings, want := range map[string]string{
		"[disk a]\ntagret = null:1G":   "unknown key",
		"[disk]\ntarget = null:1G":     "write [disk NAME]",
		"iosp = 1\n" + oneDisk:         "unknown key",
		"target = null:1G\n" + oneDisk: "target belongs to one disk",
		"name = a b\n" + oneDisk:       "not a name",
	} {
		s := newSidecar(t, settings)
		if err := run(t.Context(), s.args); !usage.Is(err) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v", settings, err)
		}
		s.wantFiles("")
	}
}

func TestADiskStartsWhenItsStorageAppears(t *testing.T) {
	s := startSidecar(t, "[disk a]\nblk-file = DIR/late.img\n")
	s.want("a:failed")
	must(t, os.WriteFile(s.dir+"/draft", make([]byte, 1<<20), 0o600))
	must(t, os.Rename(s.dir+"/draft", s.dir+"/late.img"))
	must(t, servetest.Attach(t, s.dir+"/vm-a.sock").Flush())
	s.want("a:live")
}

func TestASecondSidecarOfTheSameNameIsRefused(t *testing.T) {
	s := startSidecar(t, oneDisk)
	s.call("PUT", "/v1/disks/b", nullDisk, 201)
	if err := run(t.Context(), s.args); err == nil || !strings.Contains(err.Error(), "another process") {
		t.Errorf("got %v", err)
	}
	s.crash()
	s.want("a:live b:live*")
}

func TestAReloadFollowsTheSections(t *testing.T) {
	const reload = `{"reload": true}`
	s := startSidecar(t, oneDisk+"[disk b]\ntagret = null:1G\n[disk c]\ntarget = null:1G\n")
	vm := servetest.Attach(t, s.dir+"/vm-a.sock")
	s.call("PUT", "/v1/disks/x", nullDisk, 201)
	s.want("a:live b:failed c:live x:live*")

	s.write("iops = 9\n" + oneDisk + "iops = 3\nserial = new\n[disk b]\ntarget = null:1G\n[disk d]\ntarget = null:1G\n")
	s.call("PATCH", "/v1/sidecar", reload, 200)
	s.want("a:live:3 b:live:9 d:live:9 x:live:9*")
	if needed := s.disk("a").Status.RestartNeeded; !slices.Equal(needed, []string{"serial"}) {
		t.Errorf("a restart is needed for %q", needed)
	}

	// A mistake leaves its own disk alone, and a wrong header may hide any.
	s.write("iops = 9\n" + oneDisk + "iops = many\n[dsik b]\ntarget = null:1G\n[disk d]\ntarget = null:1G\niops = 2\n")
	s.call("PATCH", "/v1/sidecar", reload, control.CodeInvalid)
	s.want("[vm.conf:5]:failed a:live:3 b:live:9 d:live:2 x:live:9*")

	s.write("[disk x]\ntarget = null:2G\n")
	s.call("PATCH", "/v1/sidecar", reload, control.CodeInUse)
	s.want("a:live:3 x:live*")
	must(t, errors.Join(vm.Flush(), vm.Close()))
	eventually(t, "the VM to leave", func() bool { return !s.disk("a").Status.FrontEnd.Attached })
	s.call("PATCH", "/v1/sidecar", reload, control.CodeConflict)

	// The section takes over the disk that was added.
	s.write("[disk x]\ntarget = null:1G\n")
	s.call("PATCH", "/v1/sidecar", reload, 200)
	s.want("x:live")
	s.wantFiles("vm-x.sock vm-x.sock.ctl vm.api vm.changes")
}

func TestOnlyTheProcessInThePidFileConnects(t *testing.T) {
	s := startSidecar(t, "peer-pidfile = DIR/link\n"+oneDisk)
	must(t, os.Symlink("pid", s.dir+"/link"))
	for _, pid := range []string{"absent", "", "0", fmt.Sprint(os.Getppid())} {
		if pid != "absent" {
			must(t, os.WriteFile(s.dir+"/pid", []byte(pid), 0o600))
		}
		if vm, err := frontend.Dial(s.dir+"/vm-a.sock", frontend.Options{}); err == nil {
			t.Errorf("%q let us in", pid)
			_ = vm.Close()
		}
	}
	must(t, os.WriteFile(s.dir+"/pid", fmt.Appendln(nil, os.Getpid()), 0o600))
	must(t, servetest.Attach(t, s.dir+"/vm-a.sock").Flush())
	if n := s.disk("a").Status.FrontEnd.Connections; n != 1 {
		t.Errorf("the server heard from %d front ends", n)
	}
}
