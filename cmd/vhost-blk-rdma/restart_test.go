package main

import (
	"bytes"
	"context"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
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
		"another volume": "[disk a]\ntarget = null:2G\n",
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
	s.call("PUT", "/v1/disks/a", `{"settings": {"blk-file": "DIR/a.img"}}`, control.CodeStartFailed)
	for _, edited := range []string{oneDisk, "[disk a]\nblk-file = DIR/a.img\nsocket-path = DIR/other.sock\n"} {
		s.write(edited)
		s.call("PATCH", "/v1/sidecar", `{"reload": true}`, control.CodeInUse)
	}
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
	s := newSidecar(t, "[disk first]\nsocket-path = DIR/first.sock\ntagret = null:1G\n"+oneDisk+"socket-path = DIR/a.sock\n")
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

	// A second sidecar would keep its own list of them.
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	if err := run(ctx, s.args); err == nil || !strings.Contains(err.Error(), "is in use") {
		t.Errorf("a second sidecar: got %v", err)
	}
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

func (s *vmSidecar) wantPath(name string, port *faketarget.Listener) {
	s.t.Helper()
	if paths := s.disk(name).Status.Paths; len(paths) != 1 || !strings.Contains(port.URL(), paths[0].Address+"/") {
		s.t.Errorf("the paths are %+v, and should be only %s", paths, port.URL())
	}
}

func TestADiskThatStaysForItsVMKeepsItsChangedPaths(t *testing.T) {
	for name, edited := range map[string]string{
		"gone": "", "moved": "[disk a]\ntarget = null:1G\nsocket-path = DIR/other.sock\n", "another volume": oneDisk,
	} {
		t.Run(name, func(t *testing.T) {
			old, moved := newTarget(t).Listen(), newTarget(t).Listen()
			s := startSidecar(t, "[disk a]\ntarget = "+old.URL()+"\n")
			s.call("PATCH", "/v1/disks/a", `{"add_paths": ["`+moved.URL()+`"]}`, 200)
			eventually(t, "the path", func() bool { status := s.disk("a").Status; return status.LivePaths() == 2 })
			s.call("PATCH", "/v1/disks/a", `{"remove_paths": ["`+old.URL()+`"], "permanent": true}`, 200)
			servetest.Attach(t, s.dir+"/vm-a.sock")
			s.write(edited)
			_, answer := s.send("PATCH", "/v1/sidecar", `{"reload": true}`)
			must(t, answer.Body.Close())
			s.crash()
			s.wantPath("a", moved)
		})
	}
}

func TestASectionTakesOverOnlyTheSameDisk(t *testing.T) {
	ours, copied := newTarget(t).Listen(), newTarget(t).Listen()
	for _, section := range []string{"target = " + copied.URL(), "socket-path = DIR/other.sock\ntarget = " + ours.URL()} {
		s := startSidecar(t, oneDisk)
		s.call("PUT", "/v1/disks/b", `{"settings": {"target": "`+ours.URL()+`"}, "permanent": true}`, 201)
		s.write(oneDisk + "[disk b]\n" + section + "\n")
		s.crash()
		s.want("[section b]:failed a:live b:live")
		s.wantPath("b", ours)
	}
}

func TestNoOtherSectionTakesTheSocketOfAWaitingVM(t *testing.T) {
	s := startSidecar(t, oneDisk)
	servetest.Attach(t, s.dir+"/vm-a.sock")
	s.write("[disk b]\ntarget = null:2G\nsocket-path = DIR/vm-a.sock\n")
	s.crash()
	s.want("a:live b:failed")
}

func TestAReloadOfTheTargetsEndsAddedPaths(t *testing.T) {
	old, moved := newTarget(t), newTarget(t).Listen()
	s := startSidecar(t, "[disk a]\ntarget = "+old.Listen().URL()+"\n")
	s.call("PATCH", "/v1/disks/a", `{"add_paths": ["`+old.Listen().URL()+`"]}`, 200)
	s.write("[disk a]\ntarget = " + moved.URL() + "\n")
	eventually(t, "a reload that can remove the old paths", func() bool {
		_, answer := s.send("PATCH", "/v1/sidecar", `{"reload": true}`)
		must(t, answer.Body.Close())
		return answer.StatusCode == 200
	})
	s.wantPath("a", moved)
}

func TestAFailedEditIsNotTheDisksSetting(t *testing.T) {
	down := newTarget(t).Listen()
	down.Down()
	s := startSidecar(t, "[disk a]\ntarget = "+newTarget(t).Listen().URL()+"\n")
	s.write("[disk a]\ntarget = " + down.URL() + "\n")
	s.call("PATCH", "/v1/sidecar", `{"reload": true}`, control.CodeInvalid)
	s.call("PUT", "/v1/disks/a", `{"settings": {"target": "`+down.URL()+`"}}`, control.CodeConflict)
}

func TestAMistypedTargetCostsAWaitingVMNoWrite(t *testing.T) {
	for name, mistake := range map[string]string{"subsystem": "x\n", "second target": "\ntarget = " + deadURL + "\n", "queue size": "\nqueue-size = 1\n"} {
		t.Run(name, func(t *testing.T) {
			old, moved := newTarget(t).Listen(), newTarget(t).Listen()
			section := "[disk a]\ntarget = " + old.URL()
			s := startSidecar(t, section)
			s.call("PATCH", "/v1/disks/a", `{"add_paths": ["`+moved.URL()+`"]}`, 200)
			eventually(t, "the path", func() bool { status := s.disk("a").Status; return status.LivePaths() == 2 })
			s.call("PATCH", "/v1/disks/a", `{"remove_paths": ["`+old.URL()+`"], "permanent": true}`, 200)
			vm, err := frontend.Dial(s.dir+"/vm-a.sock", frontend.Options{Reconnect: true})
			must(t, err)
			defer vm.Close()
			written, read := bytes.Repeat([]byte{1}, 4096), make([]byte, 4096)
			_, err = vm.WriteAt(written, 0)
			must(t, err)

			s.write(section + mistake)
			s.crash()
			s.wantPath("a", moved)
			s.write(section)
			s.call("PATCH", "/v1/sidecar", `{"reload": true}`, 200)
			s.restart()
			if _, err := vm.ReadAt(read, 0); err != nil || !bytes.Equal(read, written) {
				t.Errorf("read %v, %v", read[:4], err)
			}
		})
	}
}

func TestAWaitingVMFollowsItsFileOnceItsRecordIsDeleted(t *testing.T) {
	s := newSidecar(t, "[disk a]\nblk-file = DIR/a.img\n")
	must(t, os.WriteFile(s.dir+"/a.img", make([]byte, 1<<20), 0o600))
	s.start()
	vm, err := frontend.Dial(s.dir+"/vm-a.sock", frontend.Options{Reconnect: true})
	must(t, err)
	defer vm.Close()
	must(t, os.Rename(s.dir+"/a.img", s.dir+"/b.img"))
	s.write("[disk a]\nblk-file = DIR/b.img\n")
	s.restart()
	s.want("a:failed")
	must(t, os.Remove(s.dir+"/vm-a.sock.vm"))
	s.call("PATCH", "/v1/sidecar", `{"reload": true}`, 200)
	must(t, vm.Flush())
}

func TestAnEditDoesNotMoveTheFileOfChangesUnderAVM(t *testing.T) {
	const served, elsewhere = oneDisk + "socket-path = DIR/a.sock\n", "[disk b]\ntarget = null:1G\nsocket-path = DIR/sub/b.sock\n"
	s := newSidecar(t, served)
	must(t, os.Mkdir(s.dir+"/sub", 0o700))
	s.args = s.args[:2]
	s.start()
	servetest.Attach(t, s.dir+"/a.sock")
	for _, above := range []string{elsewhere, "socket-dir = DIR/sub\n", "name = other\n"} {
		s.write(above + served)
		s.call("PATCH", "/v1/sidecar", `{"reload": true}`, control.CodeInUse)
	}
	t.Chdir(s.dir)
	for _, dir := range []string{"DIR", "DIR/", "."} {
		s.write("socket-dir = " + dir + "\n" + elsewhere + served)
		s.call("PATCH", "/v1/sidecar", `{"reload": true}`, 200)
	}
}

func TestDeletingTheFirstSectionDoesNotMoveTheFolder(t *testing.T) {
	const first, second = oneDisk + "socket-path = DIR/a.sock\n", "[disk b]\ntarget = null:1G\n"
	for _, socket := range []string{"", "socket-path = DIR/sub/b.sock\n"} {
		s := newSidecar(t, first+second+socket)
		must(t, os.Mkdir(s.dir+"/sub", 0o700))
		s.args = s.args[:2]
		s.start()
		if b := s.disk("b").Status; !strings.Contains(b.StartError, "socket-dir = "+s.dir) {
			t.Errorf("%q: b is %s: %s", socket, b.State, b.StartError)
		}
		s.write(first + second + "socket-path = DIR/b.sock\n")
		s.call("PATCH", "/v1/sidecar", `{"reload": true}`, 200)
		servetest.Attach(t, s.dir+"/a.sock")
		s.write(second + "socket-path = DIR/b.sock\n")
		s.crash()
		s.want("a:live b:live")

		// A new first section has moved the folder already, and a refusal would only hang the VM.
		s.write(second + "socket-path = DIR/sub/b.sock\n" + first)
		s.socket = s.dir + "/sub/vm.api"
		s.crash()
		s.want("a:live b:live")
	}
}
