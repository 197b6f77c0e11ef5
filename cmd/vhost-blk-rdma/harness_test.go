package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/getkin/kin-openapi/routers/legacy"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/servetest"
)

var apiRouter = sync.OnceValues(func() (routers.Router, error) {
	spec, err := openapi3.NewLoader().LoadFromData(control.OpenAPI)
	if err != nil {
		return nil, err
	}
	return legacy.NewRouter(spec) // this validates the description
})

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// vmSidecar is a sidecar called vm, which runs in this process.
type vmSidecar struct {
	t    *testing.T
	dir  string
	args []string
	// socket is the control socket that calls go to.
	socket string
	stop   func()
}

func newSidecar(t *testing.T, settings string) *vmSidecar {
	dir := filepath.Dir(servetest.Socket(t))
	s := &vmSidecar{t: t, dir: dir, socket: dir + "/vm.api"}
	s.args = []string{"--config", dir + "/vm.conf", "--socket-dir", dir, "--state-dir", dir + "/state", "--lock-dir", dir, "--log-format", "json"}
	s.write(settings)
	return s
}

func startSidecar(t *testing.T, settings string) *vmSidecar {
	s := newSidecar(t, settings)
	s.start()
	return s
}

// write replaces the settings file. DIR in it stands for the sidecar's folder.
func (s *vmSidecar) write(settings string) {
	must(s.t, os.WriteFile(s.dir+"/vm.conf", []byte(strings.ReplaceAll(settings, "DIR", s.dir)), 0o600))
}

// start returns when every disk has started or failed.
func (s *vmSidecar) start() {
	s.t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- run(ctx, s.args) }()
	s.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			s.t.Error(err)
		}
	})
	s.t.Cleanup(s.stop)
	eventually(s.t, "the disks", func() bool {
		if len(ended) > 0 {
			s.t.FailNow()
		}
		disks, err := s.client().Disks(ctx)
		return err == nil && !slices.ContainsFunc(disks, func(d control.DiskInfo) bool { return d.Status.Disk.Size == 0 && d.Status.StartError == "" })
	})
}

func (s *vmSidecar) client() *control.Client {
	return control.NewClient(strings.TrimSuffix(s.socket, control.Suffix))
}

func (s *vmSidecar) restart() { s.stop(); s.start() }

// restartWith has the next process find the file of changes as edit leaves what it holds now.
func (s *vmSidecar) restartWith(edit func([]byte) []byte) {
	path := s.dir + "/vm.changes"
	text, err := os.ReadFile(path)
	if s.stop(); err == nil {
		must(s.t, os.WriteFile(path, edit(text), 0o600))
	}
	s.start()
}

func (s *vmSidecar) crash() { s.restartWith(func(text []byte) []byte { return text }) }

func (s *vmSidecar) reboot() {
	s.restartWith(func(text []byte) []byte {
		return bytes.Replace(text, []byte(`"boot_id": "`), []byte(`"boot_id": "an earlier `), 1)
	})
}

func (s *vmSidecar) send(method, path, body string) (*http.Request, *http.Response) {
	s.t.Helper()
	request, err := http.NewRequestWithContext(s.t.Context(), method, "http://sidecar"+path, strings.NewReader(strings.ReplaceAll(body, "DIR", s.dir)))
	must(s.t, err)
	request.Header.Set("Content-Type", "application/json")
	transport := http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", s.socket) }}
	response, err := transport.RoundTrip(request)
	must(s.t, err)
	s.t.Cleanup(func() { response.Body.Close() })
	return request, response
}

// call wants a status or an error code, and checks both request and answer against the
// OpenAPI description.
func (s *vmSidecar) call(method, path, body string, want any) (answer []byte) {
	s.t.Helper()
	request, response := s.send(method, path, body)
	answer, err := io.ReadAll(response.Body)
	must(s.t, err)
	var failure struct{ Error control.Error }
	_ = json.Unmarshal(answer, &failure)
	if want != response.StatusCode && want != failure.Error.Code {
		s.t.Fatalf("%s %s %s: got %s %.300s, want %v", method, path, body, response.Status, answer, want)
	}
	router, err := apiRouter()
	must(s.t, err)
	route, parameters, err := router.FindRoute(request)
	if err == nil {
		request.Body = io.NopCloser(strings.NewReader(body))
		input := &openapi3filter.RequestValidationInput{Request: request, PathParams: parameters, Route: route}
		must(s.t, openapi3filter.ValidateResponse(s.t.Context(), &openapi3filter.ResponseValidationInput{
			RequestValidationInput: input, Status: response.StatusCode, Header: response.Header, Body: io.NopCloser(bytes.NewReader(answer)),
			Options: &openapi3filter.Options{IncludeResponseStatus: true},
		}))
		err = openapi3filter.ValidateRequest(s.t.Context(), input)
	}
	if (err != nil) != (response.StatusCode == http.StatusBadRequest) {
		s.t.Errorf("%s %s %s: the sidecar says %s, and the description: %v", method, path, body, response.Status, err)
	}
	return answer
}

func (s *vmSidecar) disk(name string) (disk control.DiskInfo) {
	s.t.Helper()
	must(s.t, json.Unmarshal(s.call("GET", "/v1/disks/"+name, "", 200), &disk))
	return disk
}

// want compares the disks, each written as NAME:STATE or NAME:STATE:IOPS, and with a * if it
// is not permanent.
func (s *vmSidecar) want(want string) {
	s.t.Helper()
	var got []string
	eventually(s.t, "the disks to start", func() bool {
		var disks []control.DiskInfo
		must(s.t, json.Unmarshal(s.call("GET", "/v1/disks", "", 200), &disks))
		got = nil
		for _, d := range disks {
			if d.Status.Disk.Size == 0 && d.Status.StartError == "" {
				return false
			}
			text := d.Name + ":" + d.Status.State
			if limit, ok := d.Status.Limits["iops"]; ok {
				text += fmt.Sprint(":", limit.Rate)
			}
			if !d.Permanent {
				text += "*"
			}
			got = append(got, text)
		}
		return true
	})
	if slices.Sort(got); strings.Join(got, " ") != want {
		s.t.Fatalf("the disks are %q, want %q", got, want)
	}
}

// wantFiles compares what is in the sidecar's folders, apart from its settings.
func (s *vmSidecar) wantFiles(want string) {
	s.t.Helper()
	files, _ := filepath.Glob(s.dir + "/vm*")
	state, _ := filepath.Glob(s.dir + "/state/*")
	files = slices.DeleteFunc(append(files, state...), func(path string) bool { return strings.HasSuffix(path, ".conf") })
	if got := strings.ReplaceAll(strings.Join(files, " "), s.dir+"/", ""); got != want {
		s.t.Errorf("the files are %q, want %q", got, want)
	}
}
