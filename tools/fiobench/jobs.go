package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// setting is one line of a job file. A switch has no value.
type setting struct{ key, value string }

// job is a section of a job file, with the global settings that precede it.
type job struct {
	name     string
	settings []setting
}

// group is the jobs that fio would run at the same time. It makes one row.
type group struct {
	file string // its name, without folder and extension
	jobs []job
}

// placeKeys say where I/O goes. A job file's own are dropped, so that one written
// for another disk measures ours, and cannot touch that other.
var placeKeys = []string{
	"ioengine", "filename", "filename_format", "directory", "opendir", "nrfiles", "direct", "buffered", "replay_redirect",
	"libblkio_driver", "libblkio_path",
}

// readJobs divides a job file at each stonewall.
func readJobs(path string) ([]group, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	base := filepath.Base(path)
	jobs, err := parseJobs(string(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", base, err)
	}
	var groups []group
	for _, j := range jobs {
		if len(groups) == 0 || j.isOn("stonewall") || j.isOn("wait_for_previous") {
			groups = append(groups, group{file: strings.TrimSuffix(base, filepath.Ext(base))})
		}
		last := &groups[len(groups)-1]
		last.jobs = append(last.jobs, j)
	}
	return groups, nil
}

func parseJobs(text string) (jobs []job, _ error) {
	var global []setting
	var section *[]setting
	for i, line := range strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n") {
		if at := strings.IndexAny(line, "#;"); at >= 0 {
			line = line[:at]
		}
		line = strings.TrimSpace(line)
		key, value, _ := strings.Cut(line, "=")
		s := setting{strings.ToLower(strings.TrimSpace(key)), strings.TrimSpace(value)}
		switch {
		case line == "":
		case line == "[global]":
			section = &global
		case strings.HasPrefix(line, "[") && strings.HasSuffix(line, "]"):
			jobs = append(jobs, job{line[1 : len(line)-1], slices.Clone(global)})
			section = &jobs[len(jobs)-1].settings
		case section == nil:
			return nil, fmt.Errorf("line %d is outside of any section: a job file begins with [global] or [NAME]", i+1)
		case strings.HasPrefix(s.key, "include ") || s.key == "read_iolog":
			return nil, fmt.Errorf("line %d refers to another file, which could name another disk: put the whole job in this one", i+1)
		case !slices.Contains(placeKeys, s.key):
			*section = append(*section, s)
		}
	}
	if len(jobs) == 0 {
		return nil, errors.New("it has no job: add a section other than [global]")
	}
	return jobs, nil
}

// get is the last value of any of the keys, which are names of one setting.
func (j job) get(keys ...string) (value string, ok bool) {
	for _, s := range j.settings {
		if slices.Contains(keys, s.key) {
			value, ok = s.value, true
		}
	}
	return value, ok
}

func (j job) isOn(key string) bool {
	value, ok := j.get(key)
	return ok && value != "0"
}

// writes errs on the side of yes. What protects the data is fio's --readonly.
func (j job) writes() bool {
	value, ok := j.get("rw", "readwrite")
	pattern, _, _ := strings.Cut(value, ":")
	return ok && pattern != "read" && pattern != "randread"
}

func (j job) verifies() bool { return j.isOn("verify") }

func (g group) name() string {
	var names []string
	for _, j := range g.jobs {
		names = append(names, j.name)
	}
	return strings.Join(names, "+")
}

// text is a job file for this group alone. A runtime of 0 keeps the jobs' own.
func (g group) text(runtime int, inGuest bool) string {
	var b strings.Builder
	for _, j := range g.jobs {
		fmt.Fprintf(&b, "[%s]\n", j.name)
		for _, s := range j.settings {
			switch {
			case inGuest && strings.HasPrefix(s.key, "libblkio_"):
			case runtime > 0 && s.key == "runtime":
				fmt.Fprintf(&b, "runtime=%d\n", runtime)
			case s.value == "":
				fmt.Fprintln(&b, s.key)
			default:
				fmt.Fprintf(&b, "%s=%s\n", s.key, s.value)
			}
		}
		// The rows are made from these, whatever the file says.
		b.WriteString("group_reporting=0\nlat_percentiles=1\n")
	}
	return b.String()
}
