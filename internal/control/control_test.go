package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
)

// fake is a disk with one of two paths down.
type fake struct{ socket, level string }

func (f *fake) all() []Status { return []Status{f.Status()} }

func (f *fake) Status() Status {
	s := Status{
		Socket: f.socket, PID: os.Getpid(), State: StateDegraded, Version: "v1", LogLevel: f.level, Target: "nvme+rdma://a/nqn.x", RegMode: "direct",
		Disk:          Disk{Size: 1 << 30, BlockSize: 512, Serial: "s1"},
		FrontEnd:      FrontEnd{State: "running", Attached: true, PID: 9, Rings: 2, Workers: 1, MemoryBytes: 4 << 30},
		BytesZeroCopy: 3 << 20, BytesCopied: 1 << 20, CopiedByReason: map[string]uint64{"unaligned": 1 << 20, "stale": 0},
		PinnedBytes: 2 << 30, InFlight: 3, Stalls: 2, StallSeconds: 0.25, Reconnects: 1, FencesRaised: 1,
		Paths: []Path{
			{Transport: "rdma", Address: "a:4420", State: "live", ANA: "optimized", Active: true, Reconnects: 1},
			{Transport: "tcp", Address: "b:4420", State: "connecting", Error: "refused\x1b[2J"},
		},
		Jobs:   []Job{{Kind: KindMove, State: JobRunning, Phase: PhaseCopying, DoneBytes: 1 << 20, TotalBytes: 1 << 30}},
		Fences: []Fence{{Offset: 4096, Length: 8192, RemainingSeconds: 2}},
		Limits: map[string]throttle.Limit{"iops": {Rate: 500}},
	}
	h := meter.Histogram{Ticks: 2_000_000}
	h.Counts[39], h.Counts[40] = 600, 400 // on either side of 131.072 µs
	s.SetOperation(block.OpRead, 1000, 4<<20, 1, &h)
	s.Complete()
	return s
}

func (f *fake) Apply(c Change) error {
	if c.LogLevel == "loud" {
		return errors.New("too loud")
	}
	f.level = c.LogLevel
	return nil
}

func start(t *testing.T, socket string) *Server {
	t.Helper()
	s, err := Start(socket, &fake{socket, "info"}, http.NotFoundHandler(), zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

func startMetrics(t *testing.T, socket string) net.Addr {
	t.Helper()
	s, err := StartMetrics("127.0.0.1:0", (&fake{socket: socket}).all, zap.NewNop())
	must(t, err)
	t.Cleanup(s.Close)
	return s.Addr()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// leaveSocket makes the file that a killed process leaves.
func leaveSocket(t *testing.T, path string) {
	must(t, syscall.Mknod(path, syscall.S_IFSOCK|0o600, 0))
}

func get(t *testing.T, client *http.Client, url string) (code int, body string) {
	t.Helper()
	response, err := client.Get(url)
	must(t, err)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	must(t, err)
	return response.StatusCode, string(data)
}

func TestStatusAndChanges(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "vm1.sock")
	server, client := start(t, socket), NewClient(socket)
	s, err := client.Apply(t.Context(), Change{LogLevel: "debug"})
	if err != nil || s.LogLevel != "debug" || s.Name != "vm1" || s.PID != os.Getpid() || s.Requests != 1000 || s.Healthy {
		t.Errorf("got %+v, %v", s, err)
	}
	if _, err := client.Apply(t.Context(), Change{LogLevel: "loud"}); err == nil || err.Error() != "too loud" {
		t.Errorf("a refused change gave %v", err)
	}
	if _, err := client.call(t.Context(), "POST", "/settings", []byte(`{"newer":1}`)); err == nil || !strings.Contains(err.Error(), "same version") {
		t.Errorf("an unknown setting gave %v", err)
	}
	if code, body := get(t, &client.http, "http://sidecar/debug/pprof/goroutine?debug=1"); code != 200 || !strings.Contains(body, "goroutine profile") {
		t.Errorf("pprof: %d %.80s", code, body)
	}
	server.Close()
	if _, err := client.Status(t.Context()); !errors.Is(err, ErrNotRunning) || isSocket(socket+Suffix) {
		t.Errorf("after Close: %v; socket left: %t", err, isSocket(socket+Suffix))
	}
}

func TestOnlyTheOwnerMayConnect(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "a")
	defer syscall.Umask(syscall.Umask(0))
	start(t, socket)
	info, err := os.Stat(socket + Suffix)
	if must(t, err); info.Mode().Perm() != 0o600 {
		t.Errorf("mode %v", info.Mode())
	}
}

func TestOnlyAStaleSocketIsReplaced(t *testing.T) {
	t.Chdir(t.TempDir())
	leaveSocket(t, "stale"+Suffix)
	start(t, "stale")
	must(t, os.WriteFile("file"+Suffix, []byte("data"), 0o600))
	for socket, want := range map[string]string{"stale": "another process", "file": "no socket", "none/a": "create files in"} {
		if _, err := Start(socket, &fake{}, http.NotFoundHandler(), zap.NewNop()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", socket, err, want)
		}
	}
	_, err := NewClient("stale").Status(t.Context())
	if data, _ := os.ReadFile("file" + Suffix); err != nil || string(data) != "data" {
		t.Errorf("after the refusals: %v, file has %q", err, data)
	}
}

func TestSurveyReportsThoseThatDoNotAnswer(t *testing.T) {
	t.Chdir(t.TempDir())
	leaveSocket(t, "crashed"+Suffix)
	hung, err := net.Listen("unix", "hung"+Suffix)
	must(t, err)
	defer hung.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	all := append(Survey(t.Context(), []string{"missing", "crashed"}), Survey(ctx, []string{"hung"})...)
	for i, want := range [][2]string{{StateStopped, "check the path"}, {StateStopped, "crashed or was killed"}, {StateUnknown, "does not answer"}} {
		if s := all[i]; s.State != want[0] || !strings.Contains(s.Problems[0], want[1]) || s.Healthy || s.Health() != Down {
			t.Errorf("%s: state %s, problems %q", s.Name, s.State, s.Problems)
		}
	}
}

func TestHealth(t *testing.T) {
	for want, cases := range map[Health][]Status{
		Healthy:  {{State: StateLive, Errors: 5, Fences: []Fence{{}}}},
		Degraded: {{State: StateDegraded}, {State: StateLive, Paths: []Path{{State: "failed"}}}},
		Down: {
			{State: StateConnecting}, {State: StateWaiting}, {State: StateFailed},
			{State: StateLive, FrontEnd: FrontEnd{BrokenRings: 1}}, {State: StateLive, FrontEnd: FrontEnd{Problem: "wrong disk"}},
		},
	} {
		for _, s := range cases {
			s.Complete()
			data, _ := json.Marshal(s)
			if s.Health() != want || s.Healthy != (want == Healthy) || strings.Contains(string(data), "null") {
				t.Errorf("health %d, want %d: %s", s.Health(), want, data)
			}
		}
	}
}

// hostOf has one process, with the sockets of this one under the given name.
func hostOf(t *testing.T, name string, folders ...string) Host {
	h := Host{Folders: folders, Proc: t.TempDir()}
	process := filepath.Join(h.Proc, "7")
	must(t, os.Mkdir(process, 0o700))
	must(t, os.WriteFile(process+"/comm", []byte(name+"\n"), 0o600))
	for _, part := range []string{"fd", "net"} {
		must(t, os.Symlink(fmt.Sprintf("/proc/%d/%s", os.Getpid(), part), filepath.Join(process, part)))
	}
	return h
}

func TestFindsEverySidecar(t *testing.T) {
	run, other := t.TempDir(), t.TempDir()
	deep := filepath.Join(other, strings.Repeat("d", maxAddress))
	must(t, os.Mkdir(deep, 0o700))
	want := []string{other + "/a b.sock", run + "/crashed.sock", deep + "/long.sock", run + "/twin.sock", other + "/twin.sock", run + "/unborn.sock"}
	for _, socket := range slices.Delete(slices.Clone(want[:5]), 1, 2) {
		start(t, socket)
	}
	leaveSocket(t, want[1]+Suffix)
	leaveSocket(t, want[1])
	leaveSocket(t, want[5])

	host := hostOf(t, program, run)
	if got, err := host.Sockets(); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v\nwant %q", got, err, want)
	}
	if got, _ := hostOf(t, "ovs-vswitchd").Sockets(); len(got) > 0 {
		t.Errorf("took another program's sockets for a sidecar's: %q", got)
	}
	for name, want := range map[string]string{
		" a b ": want[0], "long.sock": want[2], want[3] + Suffix: want[3], "new": run + "/new.sock", "new.sock": "new.sock", "twin": want[3], "": "",
	} {
		if got, err := host.Resolve(name); got != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %q, %v; want %q", name, got, err, want)
		}
	}
	if got, err := hostOf(t, program, t.TempDir()).Resolve("twin"); err == nil {
		t.Errorf("of two disks with one name, took %s", got)
	}
	if _, err := NewClient(want[2]).Status(t.Context()); err != nil {
		t.Errorf("a long path: %v", err)
	}
}

func TestDescribe(t *testing.T) {
	s := (&fake{"/run/vm1.sock", "info"}).Status()
	s.PID, s.UptimeSeconds = 8, 3700
	var out strings.Builder
	Describe(&out, &s)
	List(&out, []Status{s, {Name: "vm2", State: StateStopped, Problems: []string{"gone"}}})
	const want = `vm1: degraded
  Problem   path tcp b:4420 is down: refused?[2J
  Socket    /run/vm1.sock
  Process   8, up 1h01m, version v1, log level info
  Target    nvme+rdma://a/nqn.x
  Disk      1 GiB in blocks of 512 bytes, serial s1
  VM        running, process 9, 2 queues on 1 worker, 4 GiB of memory
  Paths     rdma a:4420: live, optimized, in use, 1 reconnect
            tcp b:4420: connecting
  Fences    writes to 8 KiB at byte 4096 wait 2 s more
  Data      75.0% zero-copy: 3 MiB direct, 1 MiB copied
            reasons to copy: unaligned 1 MiB
            registration mode direct, 2 GiB pinned
  Limits    iops 500
  Jobs      move: copying, 1 MiB of 1 GiB
  Requests  1k done, 3 in flight, 1 error
  Fabric    2 stalls (250 ms), 0 retries, 0 timeouts, 1 reconnect, 1 fence

  OPERATION  REQUESTS  BYTES  ERRORS  MEAN    P50     P99     P99.9
  read       1k        4 MiB  1       128 µs  128 µs  163 µs  164 µs
DISK  STATE     VM       SIZE   PATHS  REQUESTS  ERRORS  ZERO-COPY  TARGET
vm1   degraded  running  1 GiB  1/2    1k        1       75.0%      nvme+rdma://a/nqn.x
vm2   stopped   -        -      -      -         -       -          -

vm1: path tcp b:4420 is down: refused?[2J
vm1: move: copying, 1 MiB of 1 GiB
vm2: gone
`
	if out.String() != want {
		t.Errorf("got:\n%s\nwant:\n%s", &out, want)
	}
	if almost, hardly := Share(999_999, 1e6), Share(1, 1e6); almost != "99.9%" || hardly != "0.1%" {
		t.Errorf("shares round to %s and %s", almost, hardly)
	}
}
