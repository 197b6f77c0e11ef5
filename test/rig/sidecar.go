package rig

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"
)

// Sidecar is a vhost-blk-rdma that serves a disk. Its fields apply at each start.
type Sidecar struct {
	*Process // The one started last.

	Binary  string
	Socket  string
	Config  string   // A settings file with sections, in place of --socket-path.
	Args    []string // Flags other than --socket-path.
	Env     []string // Added to the environment.
	LockDir string   // The test's LockDir. Another folder plays another host.
	AsUser  bool     // Run as the lab's ordinary user.
	MemLock int64    // Limit of locked memory, if not zero.

	t testing.TB
}

// NewSidecar describes a sidecar without starting it.
func NewSidecar(t testing.TB, args ...string) *Sidecar {
	t.Helper()
	return &Sidecar{Binary: Binary(t), Socket: filepath.Join(Dir(t), "disk.sock"), Args: args, LockDir: LockDir(t), t: t}
}

// StartSidecar starts a sidecar and waits until it listens.
func StartSidecar(t testing.TB, args ...string) *Sidecar {
	t.Helper()
	s := NewSidecar(t, args...)
	s.Start()
	return s
}

// StartSections starts a sidecar with a disk for each target. They are called d0, d1 and
// so on, and Socket is that of the first.
func StartSections(t testing.TB, targets []string, args ...string) *Sidecar {
	t.Helper()
	s, text := NewSidecar(t, args...), ""
	for i, target := range targets {
		text += fmt.Sprintf("[disk d%d]\ntarget = %s\n", i, target)
	}
	s.Config = filepath.Join(filepath.Dir(s.Socket), "vm.conf")
	must(t, os.WriteFile(s.Config, []byte(text), 0o644))
	s.Socket = s.Disk("d0").Socket
	s.Start()
	for i := range targets {
		disk := s.Disk(fmt.Sprint("d", i))
		s.await("each disk", func() bool { return Listening(disk.Socket+".ctl") && disk.Status().Number("disk.size") > 0 })
	}
	return s
}

// Disk is a sidecar from StartSections as seen through one of its disks, until it restarts.
func (s *Sidecar) Disk(name string) *Sidecar {
	disk := *s
	disk.Socket = filepath.Join(filepath.Dir(s.Config), "vm-"+name+".sock")
	return &disk
}

// Launch starts the process and does not wait for it.
func (s *Sidecar) Launch() {
	s.t.Helper()
	var argv, env []string
	if s.MemLock != 0 {
		argv = append(argv, "prlimit", fmt.Sprint("--memlock=", s.MemLock))
	}
	if s.LockDir != "" && takesLockDir(s.t, s.Binary) {
		env = append(env, "VHOST_BLK_RDMA_LOCK_DIR="+s.LockDir)
	}
	if s.AsUser {
		RequireLab(s.t)
		argv = append(argv, "setpriv", "--reuid=lab", "--regid=lab", "--clear-groups", "--pdeathsig=keep")
		env = append(env, "HOME=/home/lab", "USER=lab")
	}
	if argv = append(argv, s.Binary); s.Config != "" {
		argv = append(argv, "--config", s.Config, "--socket-dir", filepath.Dir(s.Config))
	} else {
		argv = append(argv, "--socket-path", s.Socket)
	}
	argv = append(argv, s.Args...)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = append(append(os.Environ(), env...), s.Env...)
	s.Process = start(s.t, "the sidecar", cmd)
	s.t.Cleanup(s.leave)
}

// Start starts the process and waits until its socket and its control socket
// listen.
func (s *Sidecar) Start() {
	s.t.Helper()
	s.Launch()
	s.await("its sockets", func() bool { return Listening(s.Socket) && Listening(s.Socket+".ctl") })
}

// Restart kills the process and starts another.
func (s *Sidecar) Restart() {
	s.t.Helper()
	s.Kill()
	s.Start()
}

// Listening reports whether a Unix socket bound to path listens. It does not
// connect, which would count as a front end.
func Listening(path string) bool {
	const acceptsConnections = " 00010000 "
	table, _ := os.ReadFile("/proc/net/unix")
	for line := range strings.Lines(string(table)) {
		if strings.HasSuffix(line, " "+path+"\n") && strings.Contains(line, acceptsConnections) {
			return true
		}
	}
	return false
}

// DecodeStatus runs "status --json" and decodes its output into v, whether or
// not the disk is healthy.
func (s *Sidecar) DecodeStatus(v any) {
	s.t.Helper()
	r := Try(s.t, s.Binary, "status", "--socket-path", s.Socket, "--json")
	if err := json.Unmarshal([]byte(r.Stdout), v); err != nil {
		s.t.Fatalf("status: exit code %d: %v\n%s%s", r.Code, err, r.Stdout, r.Stderr)
	}
}

// Status is the output of "status --json". Its methods take a path of keys and
// indices, such as "paths.0.state", and fail the test if it leads nowhere.
type Status struct {
	t    testing.TB
	root any
}

// Status asks the sidecar for its status.
func (s *Sidecar) Status() Status {
	s.t.Helper()
	status := Status{t: s.t}
	s.DecodeStatus(&status.root)
	return status
}

// Value returns what is at path, or nil.
func (s Status) Value(path string) any {
	value := s.root
	for key := range strings.SplitSeq(path, ".") {
		switch parent := value.(type) {
		case map[string]any:
			value = parent[key]
		case []any:
			i, err := strconv.Atoi(key)
			if err != nil || i < 0 || i >= len(parent) {
				return nil
			}
			value = parent[i]
		default:
			return nil
		}
	}
	return value
}

func statusField[T any](s Status, path string) T {
	s.t.Helper()
	value, ok := s.Value(path).(T)
	if !ok {
		s.t.Fatalf("the status has no %T at %s: %s", value, path, s)
	}
	return value
}

// Number returns the whole number at path.
func (s Status) Number(path string) int64 {
	s.t.Helper()
	return int64(statusField[float64](s, path))
}

// Text returns the string at path.
func (s Status) Text(path string) string {
	s.t.Helper()
	return statusField[string](s, path)
}

func (s Status) String() string {
	text, _ := json.Marshal(s.root)
	return string(text)
}

// optionValue quotes text for one of QEMU's comma-separated options.
func optionValue(text string) string { return strings.ReplaceAll(text, ",", ",,") }

// BlkioOptions returns the --image-opts that reach a socket through libblkio.
func BlkioOptions(socket string) string {
	return "driver=virtio-blk-vhost-user,cache.direct=on,path=" + optionValue(socket)
}

// QemuIO runs qemu-io commands on a socket. All must succeed, and patterns must
// match.
func QemuIO(t testing.TB, socket string, commands ...string) string {
	t.Helper()
	args := []string{"--image-opts", BlkioOptions(socket)}
	for _, command := range commands {
		args = append(args, "-c", command)
	}
	out := Run(t, Tool(t, "qemu-io"), args...)
	if strings.Contains(out, "failed") { // Its asynchronous commands don't set the exit code.
		t.Fatalf("qemu-io %q:\n%s", commands, out)
	}
	return out
}

var progressLines = regexp.MustCompile(`(?m)^\S+ INFO .*\n`)

// WantRefusal runs the sidecar, which must end with that exit code and one line
// on standard error that matches each pattern, whatever the letter case. Log
// lines about steps that succeeded do not count.
func (s *Sidecar) WantRefusal(code int, patterns ...string) {
	s.t.Helper()
	begin := time.Now()
	s.Launch()
	Eventually(s.t, "the sidecar to end", func() bool { return !s.Running() || strings.Contains(s.Log(), " ready socket=") })
	if s.Running() {
		s.t.Fatal("the sidecar serves the disk")
	}
	got, elapsed := s.Wait(), time.Since(begin)
	line := strings.TrimSuffix(progressLines.ReplaceAllString(s.Log(), ""), "\n")
	s.t.Logf("%.1f s: %s", elapsed.Seconds(), line)
	if got != code || strings.Contains(line, "\n") {
		s.t.Errorf("want exit code %d and one line; got code %d", code, got)
	}
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?i)" + pattern).MatchString(line) {
			s.t.Errorf("the message does not match %q", pattern)
		}
	}
}
