package main

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/servetest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// These tests restart a sidecar whose file, stored changes and VM disagree.

func TestAnAddedDiskKeepsItsNameAndItsSocket(t *testing.T) {
	const bigger = `{"settings": {"target": "null:2G", "socket-path": "DIR/shared.sock"}, "permanent": true}`
	for name, want := range map[string]string{"a": "[section a]:failed a:live", "b": "a:failed b:live"} {
		s := startSidecar(t, oneDisk+"socket-path = DIR/shared.sock\n")
		s.call("DELETE", "/v1/disks/a", "", 204)
		s.call("PUT", "/v1/disks/"+name, bigger, 201)
		s.write(oneDisk + "socket-path = DIR/shared.sock\niops = off\n")
		for range 2 {
			s.restart()
			s.want(want)
			vm := servetest.Attach(t, s.dir+"/shared.sock")
			if size := vm.Config().Size; size != 2<<30 {
				t.Errorf("%s: the socket serves %d bytes", name, size)
			}
			must(t, vm.Close())
			s.call("PATCH", "/v1/sidecar", `{"reload": true}`, control.CodeConflict)
		}
	}
}

func TestAnEditThatAwaitsARestartIsNotTheDisksSetting(t *testing.T) {
	s := startSidecar(t, oneDisk)
	s.write("[disk a]\ntarget = null:2G\niops = 5\n")
	s.call("PATCH", "/v1/sidecar", `{"reload": true}`, 200)
	s.call("PUT", "/v1/disks/a", `{"settings": {"target": "null:2G", "iops": 5}}`, control.CodeConflict)
	s.call("PUT", "/v1/disks/a", `{"settings": {"target": "null:1G", "iops": 5}}`, 200)
}

func TestAVMKeepsItsDiskWhenTheSectionIsSpoiled(t *testing.T) {
	for name, settings := range map[string]string{
		"gone": "", "wrong": oneDisk + "iosp = 1\n", "moved": oneDisk + "socket-path = DIR/other.sock\n",
	} {
		t.Run(name, func(t *testing.T) {
			s := startSidecar(t, oneDisk)
			vm, err := frontend.Dial(s.dir+"/vm-a.sock", frontend.Options{Reconnect: true})
			must(t, err)
			defer vm.Close()
			s.write(settings)
			for _, restart := range []func(){s.crash, s.restart} {
				restart()
				s.call("DELETE", "/v1/disks/a", "", control.CodeInUse)
				must(t, vm.Flush())
				if a := s.disk("a").Status; !strings.Contains(a.LastError.Message, "served as before") {
					t.Errorf("got %+v", a)
				}
			}
		})
	}
}

func TestADiskThatCannotStartIsNotTakenFromItsVM(t *testing.T) {
	s := newSidecar(t, "[disk a]\nblk-file = DIR/a.img\n")
	must(t, os.WriteFile(s.dir+"/a.img", make([]byte, 1<<20), 0o600))
	s.start()
	servetest.Attach(t, s.dir+"/vm-a.sock")
	s.stop()
	must(t, os.Remove(s.dir+"/a.img"))
	s.start()
	s.call("DELETE", "/v1/disks/a", "", control.CodeInUse)
}

func TestAnAddedPathDoesNotOutliveAnEditOfTheTargets(t *testing.T) {
	old, moved := newTarget(t), newTarget(t)
	s := startSidecar(t, "[disk a]\ntarget = "+old.Listen().URL()+"\n")
	s.call("PATCH", "/v1/disks/a", `{"add_paths": ["`+old.Listen().URL()+`"], "permanent": true}`, 200)
	s.restart()
	if paths := s.disk("a").Status.Paths; len(paths) != 2 {
		t.Errorf("the paths are %+v", paths)
	}
	s.write("[disk a]\ntarget = " + moved.Listen().URL() + "\n")
	s.restart()
	if paths := s.disk("a").Status.Paths; len(paths) != 1 {
		t.Errorf("the paths are %+v", paths)
	}
}

func TestAMistakeDoesNotMoveTheSockets(t *testing.T) {
	s := newSidecar(t, "[disk first]\nsocket-path = DIR/first.sock\ntagret = null:1G\n"+oneDisk)
	s.args = s.args[:2]
	s.start()
	s.want("a:live first:failed")
}

func TestAddedDisksServeWithoutTheFirst(t *testing.T) {
	s := newSidecar(t, "blk-file = DIR/first.img\nsocket-path = DIR/vm.sock\n")
	s.socket = s.dir + "/vm.sock.ctl"
	must(t, os.WriteFile(s.dir+"/first.img", make([]byte, 1<<20), 0o600))
	s.start()
	s.call("PUT", "/v1/disks/b", nullDisk, 201)
	must(t, os.Remove(s.dir+"/first.img"))
	s.crash()
	s.want("b:live* vm:failed")
}

func TestAChangeThatCannotBeMadePermanentSpoilsNoOther(t *testing.T) {
	s := startSidecar(t, oneDisk)
	must(t, os.WriteFile(s.dir+"/state", nil, 0o600))
	s.call("PUT", "/v1/disks/b", `{"settings": {"target": "null:1G"}, "permanent": true}`, control.CodeNotStored)
	s.call("PATCH", "/v1/disks/a", `{"limits": {"iops": "5"}, "permanent": true}`, control.CodeNotStored)
	s.call("PATCH", "/v1/sidecar", `{"log_level": "warn", "permanent": true}`, control.CodeNotStored)
	s.call("PUT", "/v1/disks/c", nullDisk, 201)
	s.crash()
	s.want("a:live:5* c:live*")
}

func TestAKeyFromAPipeLastsThroughRetries(t *testing.T) {
	const key = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:"
	port := newTarget(t).Listen()
	port.Down()
	s := newSidecar(t, "[disk a]\ntarget = "+port.URL()+"\ndhchap-secret-file = DIR/key\n")
	must(t, syscall.Mkfifo(s.dir+"/key", 0o600))
	go func() { _ = os.WriteFile(s.dir+"/key", []byte(key), 0) }()
	s.start()
	port.Up()
	eventually(t, "the disk", func() bool { return s.disk("a").Status.State == control.StateLive })
}

func TestHealthyDisksServeWhileAStuckOneStops(t *testing.T) {
	port := newTarget(t).Listen()
	s := startSidecar(t, oneDisk+"[disk stuck]\nstop-timeout = 1h\ntarget = "+port.URL()+"\n")
	healthy, stuck := servetest.Attach(t, s.dir+"/vm-a.sock"), servetest.Attach(t, s.dir+"/vm-stuck.sock")
	must(t, stuck.Flush())
	port.Down()
	eventually(t, "the path to go", func() bool { status := s.disk("stuck").Status; return status.LivePaths() == 0 })
	must(t, stuck.Queue(0).Submit(&frontend.Request{Type: frontend.TypeWriteZeroes, Length: 512}))
	stuck.Queue(0).Kick()
	eventually(t, "the request", func() bool { return s.disk("stuck").Status.InFlight == 1 })

	go s.stop()
	eventually(t, "the stop", func() bool { return s.disk("stuck").Status.FrontEnd.State == vhostuser.StateStopping })
	must(t, healthy.Flush())
	s.call("PUT", "/v1/disks/b", nullDisk, control.CodeBusy)
	must(t, stuck.Close())
}
