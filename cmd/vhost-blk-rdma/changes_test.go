package main

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func TestHowLongAChangeLasts(t *testing.T) {
	s := startSidecar(t, oneDisk+"[disk gone]\ntarget = null:1G\n[disk kept]\ntarget = null:1G\n[disk never]\ntarget = null:1G\n")
	s.call("PATCH", "/v1/disks/a", `{"limits": {"iops": "5"}, "log_level": "error"}`, 200)
	s.call("PATCH", "/v1/disks/kept", `{"limits": {"iops": "6"}, "permanent": true}`, 200)
	s.call("DELETE", "/v1/disks/gone", "", 204)
	s.call("DELETE", "/v1/disks/never?permanent=true", "", 204)
	s.call("PUT", "/v1/disks/x", nullDisk, 201)
	s.call("PATCH", "/v1/disks/x", `{"limits": {"iops": "7"}}`, 200)
	s.call("PUT", "/v1/disks/y", `{"settings": {"target": "null:1G"}, "permanent": true}`, 201)
	wantLevel := func(want string) {
		t.Helper()
		if got := s.disk("a").Status.LogLevel; got != want {
			t.Errorf("the log level is %s, want %s", got, want)
		}
	}
	for range 2 {
		s.want("a:live:5* kept:live:6 x:live:7* y:live")
		wantLevel("error")
		s.crash()
	}
	s.restart()
	s.want("a:live gone:live kept:live:6 x:live:7* y:live")
	wantLevel("info")
	s.reboot()
	s.want("a:live gone:live kept:live:6 y:live")

	s.call("DELETE", "/v1/disks/y", "", 204)
	s.call("PATCH", "/v1/disks/kept", `{"limits": {"iops": "off"}, "permanent": true}`, 200)
	s.write(oneDisk + "[disk never]\ntarget = null:2G\n")
	s.reboot()
	s.want("a:live never:live")
	s.stop()
	s.wantFiles("")
}

func TestAnEditOfTheSettingsEndsAChange(t *testing.T) {
	for name, next := range map[string]func(*vmSidecar){
		"reload": func(s *vmSidecar) { s.call("PATCH", "/v1/sidecar", `{"reload": true}`, 200) },
		"crash":  (*vmSidecar).crash,
	} {
		t.Run(name, func(t *testing.T) {
			s := startSidecar(t, oneDisk+"iops = 1\n[disk b]\ntarget = null:1G\niops = 1\n")
			for _, disk := range []string{"a", "b"} {
				s.call("PATCH", "/v1/disks/"+disk, `{"limits": {"iops": "5"}, "permanent": true}`, 200)
			}
			for _, iops := range []string{"2", "1"} {
				s.write(oneDisk + "iops = " + iops + "\n[disk b]\ntarget = null:1G\niops = 1\nbandwidth = 1M\n")
				next(s)
				s.want("a:live:" + iops + " b:live:5")
			}
			s.write(oneDisk + "[disk b]\ntarget = null:2G\niops = 1\n")
			s.crash()
			s.want("a:live b:live:1") // another volume
		})
	}
}

// newTarget returns a server with a volume that is the same on each.
func newTarget(t *testing.T) *faketarget.Server {
	subsystem := faketarget.New("nqn.2026-01.test:paths")
	subsystem.AddNamespace(faketarget.Namespace{Size: 1 << 20, UUID: [16]byte{1}})
	return faketarget.Serve(t, subsystem, faketarget.Framing{})
}

func TestChangedPathsSurviveACrash(t *testing.T) {
	target := newTarget(t)
	first, second := target.Listen().URL(), target.Listen().URL()
	s := startSidecar(t, "[disk a]\ntarget = "+first+"\n")
	wantPaths := func(urls ...string) {
		t.Helper()
		eventually(t, fmt.Sprint("the paths ", urls), func() bool {
			return slices.EqualFunc(s.disk("a").Status.Paths, urls, func(p control.Path, url string) bool {
				return p.State == control.StateLive && strings.Contains(url, p.Address+"/")
			})
		})
	}
	for range 2 {
		s.call("PATCH", "/v1/disks/a", `{"add_paths": ["`+second+`"]}`, 200)
		wantPaths(first, second)
	}
	for range 2 {
		s.call("PATCH", "/v1/disks/a", `{"remove_paths": ["`+first+`"]}`, 200)
		wantPaths(second)
	}
	s.crash()
	wantPaths(second)
	s.restart()
	wantPaths(first)
}

func TestVersion1OfTheFileOfChangesOpens(t *testing.T) {
	s := newSidecar(t, "iops = 9\n"+oneDisk+"[disk b]\ntarget = null:1G\n")
	sample, err := os.ReadFile("testdata/changes-v1.json")
	must(t, errors.Join(err, os.Mkdir(s.dir+"/state", 0o700), os.WriteFile(s.dir+"/state/vm.permanent", sample, 0o600)))
	s.start()
	s.want("a:live:5 x:live:9")
	if x := s.disk("x").Status; x.LogLevel != "warn" || x.Disk.Serial != "added" {
		t.Errorf("got %+v", x)
	}
}

func TestAFileOfChangesThatCannotBeTrustedIsSetAside(t *testing.T) {
	for name, spoil := range map[string]func(path string, text []byte) error{
		"cut short": func(path string, text []byte) error { return os.WriteFile(path, text[:len(text)/2], 0o600) },
		"newer": func(path string, text []byte) error {
			return os.WriteFile(path, bytes.Replace(text, []byte(`"version": 1`), []byte(`"version": 2`), 1), 0o600)
		},
		"open to others": func(path string, _ []byte) error { return os.Chmod(path, 0o666) },
		"a link": func(path string, _ []byte) error {
			return errors.Join(os.Rename(path, filepath.Dir(path)+"/other"), os.Symlink("other", path))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := startSidecar(t, oneDisk)
			s.call("PUT", "/v1/disks/x", nullDisk, 201)
			s.stop()
			text, err := os.ReadFile(s.dir + "/vm.changes")
			must(t, errors.Join(err, spoil(s.dir+"/vm.changes", text)))
			s.start()
			s.want("a:live")
			s.stop()
			s.wantFiles("vm.changes.bad")
		})
	}
}

// The model knows, for each name, the limit in force and the one that is permanent: 0 for
// none, and -1 where there is no disk.
func TestRandomCallsAndRestartsAgreeWithAModel(t *testing.T) {
	for seed := range uint64(8) {
		rng := rand.New(rand.NewPCG(seed, 0))
		s := startSidecar(t, "log-level = error\n"+oneDisk)
		type disk struct {
			added bool
			iops  int
		}
		none, configured := disk{iops: -1}, disk{}
		now := map[string]disk{"a": configured, "x": none, "y": none}
		kept := maps.Clone(now)
		for range 60 {
			name, permanent := []string{"a", "x", "y"}[rng.IntN(3)], rng.IntN(3) == 0
			route := "/v1/disks/" + name
			switch rng.IntN(9) {
			case 0, 1:
				want := 200
				if now[name] == none {
					want, now[name] = 201, disk{added: true}
				}
				s.call("PUT", route, fmt.Sprintf(`{"settings": {"target": "null:1G"}, "permanent": %t}`, permanent), want)
			case 2, 3:
				if now[name] == none {
					continue
				}
				now[name] = disk{now[name].added, 1 + rng.IntN(9)}
				s.call("PATCH", route, fmt.Sprintf(`{"limits": {"iops": "%d"}, "permanent": %t}`, now[name].iops, permanent), 200)
			case 4, 5:
				s.call("DELETE", fmt.Sprint(route, "?permanent=", permanent), "", 204)
				now[name], permanent = none, permanent || kept[name].added
			case 6:
				s.crash()
				permanent = false
			case 7:
				s.restart()
				if permanent = false; !now["a"].added {
					now["a"] = kept["a"]
				}
			case 8:
				s.reboot()
				now, permanent = maps.Clone(kept), false
			}
			if permanent {
				kept[name] = now[name]
			}
			var want []string
			for _, name := range slices.Sorted(maps.Keys(now)) {
				text := strings.TrimSuffix(fmt.Sprint(name, ":live:", now[name].iops), ":0")
				if now[name] != kept[name] {
					text += "*"
				}
				if now[name] != none {
					want = append(want, text)
				}
			}
			s.want(strings.Join(want, " "))
		}
		s.stop()
	}
}
