package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sidecar"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/servetest"
)

const (
	oneDisk  = "[disk a]\ntarget = null:1G\n"
	nullDisk = `{"settings": {"target": "null:1G"}}`
	deadURL  = "nvme+tcp://127.0.0.1:1/nqn.2026-01.test:dead"
)

func TestCallsAreIdempotent(t *testing.T) {
	s := startSidecar(t, "iops = 9\n"+oneDisk)
	s.call("PUT", "/v1/disks/b", `{"settings": {"target": ["null:1G"], "read-only": true, "queue-size": 64}}`, 201)
	s.call("PUT", "/v1/disks/b", `{"settings": {"TARGET": "null:1GiB", "read_only": "yes", "queue-size": "64"}}`, 200)
	s.call("PUT", "/v1/disks/a", nullDisk, 200)
	if b := s.disk("b"); !b.Status.Disk.ReadOnly || b.Socket != s.dir+"/vm-b.sock" || b.Origin != "api" || b.Status.Sidecar != "vm" {
		t.Errorf("got %+v", b)
	}
	for range 2 {
		s.call("PATCH", "/v1/disks/a", `{"limits": {"iops": "5"}}`, 200)
		s.call("PATCH", "/v1/sidecar", `{"log_level": "warn", "reload": true}`, 200)
		s.want("a:live:5* b:live:9*")
	}
	for range 2 {
		s.call("DELETE", "/v1/disks/b", "", 204)
		s.wantFiles("vm-a.sock vm-a.sock.ctl vm.api vm.changes")
	}
	if got := s.call("GET", "/v1/sidecar", "", 200); !strings.Contains(string(got), `"log_level":"warn","disks":1`) {
		t.Errorf("got %s", got)
	}
	s.call("GET", "/v1/openapi.yaml", "", 200)
	s.stop()
	s.wantFiles("")
}

func TestOneOfManyEqualCallsAddsTheDisk(t *testing.T) {
	s := startSidecar(t, "")
	var calls sync.WaitGroup
	statuses := make([]int, 8)
	for i := range statuses {
		calls.Go(func() {
			_, response := s.send("PUT", "/v1/disks/b", nullDisk)
			statuses[i] = response.StatusCode
		})
	}
	calls.Wait()
	if slices.Sort(statuses); statuses[0] != 200 || statuses[6] != 200 || statuses[7] != 201 {
		t.Errorf("got %v", statuses)
	}
}

func TestErrorsHaveCodesAndChangeNothing(t *testing.T) {
	s := startSidecar(t, oneDisk)
	servetest.Attach(t, s.dir+"/vm-a.sock")
	put := func(settings string) string { return `{"settings": {` + settings + `}}` }
	for _, c := range []struct {
		method, path, body string
		code               control.Code
		retry              bool
		text               string
	}{
		{"GET", "/v1/volumes", "", "bad_request", false, "no route"},
		{"POST", "/v1/disks/b", nullDisk, "bad_request", false, "no route"},
		{"PUT", "/v1/disks/b", `{"settings": {}, "newer": 1}`, "bad_request", false, "unknown field"},
		{"PUT", "/v1/disks/b", put(`"target": null`), "bad_request", false, "a setting is"},
		{"DELETE", "/v1/disks/a?force=please", "", "bad_request", false, "force=true"},
		{"GET", "/v1/disks/b", "", "not_found", false, `"b"`},
		{"PATCH", "/v1/disks/b", "{}", "not_found", false, `"b"`},
		{"PUT", "/v1/disks/b%20c", nullDisk, "invalid", false, "not a name"},
		{"PUT", "/v1/disks/b", put(""), "invalid", false, "name a disk"},
		{"PUT", "/v1/disks/b", put(`"tagret": "null:1G"`), "invalid", false, "nearest known key is target"},
		{"PUT", "/v1/disks/b", put(`"target": "null:1G", "workers": 2`), "invalid", false, "all of a sidecar's disks"},
		{"PUT", "/v1/disks/b", put(`"target": "null:1G", "config": "/etc/passwd"`), "invalid", false, "all of a sidecar's disks"},
		{"PUT", "/v1/disks/b", put(`"target": "` + deadURL + `", "queue-size": 1`), "invalid", false, "queue size"},
		{"PATCH", "/v1/disks/a", `{"limits": {"iops": "5", "bandwidth": "fast"}}`, "invalid", false, "bandwidth"},
		{"PATCH", "/v1/sidecar", `{"log_level": "loud"}`, "invalid", false, "not a log level"},
		{"PUT", "/v1/disks/a", put(`"target": "null:2G"`), "conflict", false, "other settings"},
		{"PUT", "/v1/disks/b", put(`"target": "null:1G", "socket-path": "DIR/./vm-a.sock"`), "conflict", false, "the same socket"},
		{"DELETE", "/v1/disks/a", "", "in_use", true, "detach it"},
		{"PUT", "/v1/disks/b", put(`"target": "` + deadURL + `"`), "unreachable", true, "connection refused"},
		{"PUT", "/v1/disks/b", put(`"blk-file": "DIR/absent"`), "start_failed", false, "absent"},
	} {
		var got struct{ Error control.Error }
		must(t, json.Unmarshal(s.call(c.method, c.path, c.body, c.code), &got))
		if got.Error.Retry != c.retry || !strings.Contains(got.Error.Message, c.text) {
			t.Errorf("%s %s %s: got %+v", c.method, c.path, c.body, got.Error)
		}
		s.want("a:live")
	}
	s.call("DELETE", "/v1/disks/a?force=true", "", 204)
	s.want("")
}

func TestADiskThatCannotBeStoredIsNotAdded(t *testing.T) {
	s := startSidecar(t, oneDisk)
	must(t, os.MkdirAll(s.dir+"/vm.changes.new/in the way", 0o700))
	s.call("PUT", "/v1/disks/b", nullDisk, control.CodeNotStored)
	s.call("DELETE", "/v1/disks/a", "", control.CodeNotStored)
	s.want("a:live")
	must(t, os.RemoveAll(s.dir+"/vm.changes.new"))
	s.call("PUT", "/v1/disks/b", nullDisk, 201)
}

func TestThereIsALimitOnDisks(t *testing.T) {
	var settings string
	for i := range sidecar.MaxDisks + 1 {
		settings += fmt.Sprintf("[disk d%d]\ntarget = null:1G\n", i)
	}
	s := startSidecar(t, settings)
	if last := s.disk(fmt.Sprint("d", sidecar.MaxDisks)).Status; !strings.Contains(last.StartError, "at most 64 disks") || !s.disk("d63").Status.Healthy {
		t.Errorf("the last disk: %+v", last)
	}
	s.call("PUT", "/v1/disks/b", nullDisk, control.CodeTooMany)
}

func TestADisksOwnSocketHasItsRoutesAndTheAPI(t *testing.T) {
	s := startSidecar(t, oneDisk+"[disk b]\ntarget = null:1G\n")
	if all := string(s.call("GET", "/metrics", "", 200)); !strings.Contains(all, `{disk="a"`) || !strings.Contains(all, `{disk="b"`) {
		t.Errorf("the sidecar's metrics lack a disk:\n%s", all)
	}
	s.socket = s.dir + "/vm-b.sock.ctl"
	if own := string(s.call("GET", "/metrics", "", 200)); strings.Contains(own, `{disk="a"`) || !strings.Contains(own, `{disk="b"`) {
		t.Errorf("b's metrics:\n%s", own)
	}
	s.call("POST", "/settings", `{"limits": {"iops": "7"}}`, 200)
	s.call("POST", "/settings", `{"limits": {"iops": "many"}}`, 422)
	s.call("POST", "/settings", `{"newer": true}`, 400)
	if status := string(s.call("GET", "/status", "", 200)); !strings.HasPrefix(status, `{"name":"b"`) {
		t.Errorf("got %s", status)
	}
	s.want("a:live b:live:7*")
	s.call("DELETE", "/v1/disks/b", "", 204)
}

func TestASidecarForOneDiskTakesMore(t *testing.T) {
	s := newSidecar(t, "target = null:2G\nserial = first\nsocket-path = DIR/vm.sock\niops = 9\n")
	s.socket = s.dir + "/vm.sock.ctl"
	s.start()
	s.call("PUT", "/v1/disks/b", nullDisk, 201)
	s.call("PATCH", "/v1/disks/vm", `{"limits": {"iops": "5"}}`, 200)
	s.call("DELETE", "/v1/disks/vm", "", control.CodeInvalid)
	s.crash()
	s.want("b:live:9* vm:live:5*")
	if b := s.disk("b").Status.Disk; b.Serial != "" || b.Size != 1<<30 {
		t.Errorf("the second disk has taken after the first: %+v", b)
	}
	s.restart()
	s.want("b:live:9* vm:live:9")
}

func TestEvents(t *testing.T) {
	s := startSidecar(t, oneDisk)
	spec, err := openapi3.NewLoader().LoadFromData(control.OpenAPI)
	must(t, err)
	_, response := s.send("GET", "/v1/events", "")
	lines := bufio.NewReader(response.Body)
	next := func() (text string) {
		t.Helper()
		line, err := lines.ReadBytes('\n')
		must(t, err)
		var event control.Event
		var raw any
		must(t, errors.Join(json.Unmarshal(line, &event), json.Unmarshal(line, &raw)))
		must(t, spec.Components.Schemas["Event"].Value.VisitJSON(raw))
		if text = event.Type + " " + event.Disk; event.Status != nil {
			text += " " + event.Status.State + " " + event.Status.FrontEnd.State
		}
		return text
	}
	want := func(want string) {
		t.Helper()
		for got := next(); got != want; got = next() {
			if !strings.HasPrefix(got, "state b") {
				t.Fatalf("got %q, want %q", got, want)
			}
		}
	}
	want("state a live waiting")
	s.call("PUT", "/v1/disks/b", nullDisk, 201)
	want("added b")
	vm := servetest.Attach(t, s.dir+"/vm-b.sock")
	want("state b live running")
	s.call("PATCH", "/v1/disks/b", `{"limits": {"iops": "5"}}`, 200)
	want("changed b")
	must(t, vm.Close())
	want("state b live waiting")
	s.call("DELETE", "/v1/disks/b", "", 204)
	want("removed b")

	for range 7 {
		if _, response := s.send("GET", "/v1/events", ""); response.StatusCode != http.StatusOK {
			t.Fatal(response.Status)
		}
	}
	s.call("GET", "/v1/events", "", control.CodeBusy)
}
