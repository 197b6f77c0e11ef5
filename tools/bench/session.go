package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"
)

// sample is one run of one backend, as the results file has it.
type sample struct {
	Part    string `json:"part"`
	Row     string `json:"row,omitempty"`
	Backend string `json:"backend,omitempty"`
	Values  values `json:"values,omitempty"`
	Text    string `json:"text,omitempty"`
}

type values map[string]float64

// session is the measuring on one machine: this one, or the lab.
type session struct {
	options
	ctx      context.Context
	part     string
	results  *json.Encoder
	dir      string // for sockets and logs
	releases []release
	started  []*backend
	exported int // of the lab's null_blk devices
}

// release is a build of the daemon.
type release struct{ program, version string }

// addRelease returns its full version.
func (s *session) addRelease(program string) (string, error) {
	text, err := output(program, "--version")
	m := regexp.MustCompile(`version ((\d+\.\d+)[.\d]*)`).FindStringSubmatch(text)
	if m == nil {
		return "", fmt.Errorf("%s has no version: %w", program, err)
	}
	if !slices.ContainsFunc(s.releases, func(r release) bool { return r.version == m[2] }) {
		s.releases = append(s.releases, release{program, m[2]})
	}
	return m[1], nil
}

func measure(ctx context.Context, o options, out io.Writer) (err error) {
	s := &session{options: o, ctx: ctx, results: json.NewEncoder(out)}
	if s.dir, err = os.MkdirTemp("", "vbr-bench"); err != nil {
		return err
	}
	defer os.RemoveAll(s.dir)
	if o.inLab {
		_, err = output("modprobe", "null_blk", "nr_devices=20", "gb=1", "irqmode=0")
		if err == nil {
			_, err = s.addRelease(daemon)
		}
	} else {
		err = s.describeMachine()
	}
	for _, p := range o.chosen(o.inLab) {
		if err == nil {
			s.part = p.name
			err = p.measure(s)
			s.stopAll()
		}
	}
	return err
}

func (s *session) describeMachine() error {
	image, err := output(filepath.Join(s.checkout, "scripts/lab"), "path")
	if err != nil {
		return err
	}
	var daemons []string
	for _, program := range []string{daemon, filepath.Join(image, "bin", daemon), filepath.Join(image, "bin", daemon+"-backports")} {
		version, err := s.addRelease(program)
		if err != nil {
			return err
		}
		daemons = append(daemons, version)
	}
	programs := []string{s.program(product)}
	if s.spdk != "" {
		programs = append(programs, spdkProgram(s.spdk))
	}
	var versions []string
	for _, program := range programs {
		text, err := output(program, "--version")
		if err != nil {
			return err
		}
		versions = append(versions, regexp.MustCompile(`(?s)( \(Debian|\n).*`).ReplaceAllString(text, ""))
	}
	versions = append(versions, daemon+" "+strings.Join(daemons, " and "))
	cpu := "an unknown CPU"
	info, _ := os.ReadFile("/proc/cpuinfo")
	if m := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); m != nil {
		cpu = string(m[1])
	}
	return s.results.Encode(sample{Part: "machine", Text: fmt.Sprintf("%s; %d cores of %s.", strings.Join(versions, ", "), runtime.NumCPU(), cpu)})
}

// program is the path of one of our builds.
func (s *session) program(name string) string {
	if s.inLab {
		return name
	}
	return filepath.Join(s.checkout, "bin", name)
}

// until waits for a condition, for as long as the slowest start could take.
func (s *session) until(what string, done func() (bool, error)) error {
	for start := time.Now(); time.Since(start) < patience && s.ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
	}
	return fmt.Errorf("gave up waiting for %s", what)
}
