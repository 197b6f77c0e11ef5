package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/servetest"
)

func TestJobsInTheAPI(t *testing.T) {
	file := filepath.Join(t.TempDir(), "a.raw")
	must(t, os.WriteFile(file, make([]byte, 1<<20), 0o600))
	s := startSidecar(t, "[disk a]\nblk-file = "+file+"\n")
	servetest.Attach(t, s.dir+"/vm-a.sock")
	_, response := s.send("GET", "/v1/events", "")
	events := json.NewDecoder(response.Body)
	wantEvents := func(want string) {
		t.Helper()
		var got []string
		for state := control.JobRunning; state == control.JobRunning; {
			var e control.Event
			if must(t, events.Decode(&e)); e.Job != nil {
				got, state = append(got, e.Job.Phase+"/"+e.Job.State), e.Job.State
			}
		}
		if strings.Join(got, " ") != want {
			t.Errorf("the events are %v, want %s", got, want)
		}
	}

	const backup = `{"backup": {"disks": ["a"], "checkpoint": "c"}}`
	s.call("PUT", "/v1/jobs/b1", backup, 201)
	s.call("PUT", "/v1/jobs/b1", backup, 200)
	s.call("PUT", "/v1/jobs/b1", `{"backup": {"disks": ["a"]}}`, control.CodeConflict)
	s.call("PUT", "/v1/jobs/b2", `{"backup": {"disks": ["a"]}}`, control.CodeConflict)
	s.call("DELETE", "/v1/disks/a/checkpoints/c", "", control.CodeInUse)
	if got := s.call("PATCH", "/v1/jobs/b1", `{"rate": 4096}`, 200); !strings.Contains(string(got), `"rate":4096`) {
		t.Errorf("got %s", got)
	}
	if metrics := string(s.call("GET", "/metrics", "", 200)); !strings.Contains(metrics, `job_total_bytes{disk="a",kind="backup"`) {
		t.Errorf("the metrics lack the job:\n%s", metrics)
	}
	for range 2 {
		s.call("PATCH", "/v1/jobs/b1", `{"finish": true}`, 200)
	}
	wantEvents("serving/running serving/done")

	s.call("PUT", "/v1/jobs/b2", `{"backup": {"disks": ["a"], "since": "other"}}`, control.CodeNoCheckpoint)
	s.call("PUT", "/v1/jobs/b2", `{"backup": {"disks": ["z"]}}`, control.CodeNotFound)
	s.call("GET", "/v1/jobs/b2", "", control.CodeNotFound)
	s.call("PUT", "/v1/jobs/b2", `{"backup": {"disks": ["a"], "since": "c"}}`, 201)
	s.call("DELETE", "/v1/jobs/b2", "", 200)
	wantEvents("serving/running serving/canceled")
	s.call("DELETE", "/v1/disks/a/checkpoints/c", "", 204)

	s.call("PUT", "/v1/jobs/m", `{"move": {"disk": "a", "file": "`+file+`2"}}`, 201)
	wantEvents("starting/running checking/running copying/running switching/running switching/done")
	s.call("GET", "/v1/jobs", "", 200)
	if status := s.disk("a").Status; status.Target != file+"2" || !status.SettingsOutdated || len(status.Checkpoints) > 0 {
		t.Errorf("got %+v", status)
	}
}
