package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// row is the result of one group of jobs. What is not known is null.
type row struct {
	File           string   `json:"file"`
	Job            string   `json:"job"`
	Error          string   `json:"error,omitempty"`
	Requests       uint64   `json:"requests"`
	IOPS           float64  `json:"iops"`
	BytesPerSecond float64  `json:"bytes_per_second"`
	Latency        latency  `json:"latency_us"`
	CPU            *float64 `json:"backend_cpu_us_per_request"`
	ZeroCopy       *float64 `json:"zero_copy_share"`
}

type latency struct {
	P50  float64 `json:"p50"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p999"`
}

func measure(ctx context.Context, o options, b *backend, g group) row {
	r := row{File: g.file, Job: g.name()}
	before := b.counters()
	output, err := runFio(ctx, o, b, g)
	after := b.counters()
	if err == nil {
		err = r.read(output)
	}
	if err != nil {
		r.Error = err.Error()
		return r
	}
	if cpu := after.cpu - before.cpu; cpu > 0 {
		r.CPU = new(float64(cpu) / float64(time.Microsecond) / float64(r.Requests))
	}
	direct := float64(after.ZeroCopy) - float64(before.ZeroCopy)
	if moved := direct + float64(after.Copied) - float64(before.Copied); moved > 0 {
		r.ZeroCopy = new(direct / moved)
	}
	return r
}

func runFio(ctx context.Context, o options, b *backend, g group) ([]byte, error) {
	argv := slices.Clone(o.fio)
	// Threads share one connection, and a backend takes no more.
	disk := "ioengine=libblkio\nlibblkio_driver=virtio-blk-vhost-user\nlibblkio_path=" + b.socket + "\nthread\n"
	if o.lab != "" {
		argv = []string{o.lab, "--timeout", "0", "--memory", "1G", "--disk", b.socket, "--share", o.work, "run", "fio"}
		disk = "ioengine=io_uring\nfilename=/dev/vdb\ndirect=1\nallow_file_create=0\n"
	}
	jobFile, outputFile := filepath.Join(o.work, "job.fio"), filepath.Join(o.work, "fio.json")
	text := "[global]\n" + disk + "verify_state_save=0\n" + g.text(o.runtime, o.lab != "")
	if err := errors.Join(os.WriteFile(jobFile, []byte(text), 0o600), os.RemoveAll(outputFile)); err != nil {
		return nil, err
	}
	if !b.writable {
		argv = append(argv, "--readonly")
	}
	argv = append(argv, "--output-format=json+", "--output="+outputFile, jobFile)

	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay, cmd.SysProcAttr = 5*time.Second, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	messages, err := cmd.CombinedOutput()
	// fio writes some of its remarks ahead of the JSON.
	output, _ := os.ReadFile(outputFile)
	remarks, output, _ := bytes.Cut(append([]byte("\n"), output...), []byte("\n{"))
	if err != nil {
		lines := strings.Split(strings.TrimSpace(string(messages)+string(remarks)), "\n")
		return nil, fmt.Errorf("fio: %w: %s", err, strings.Join(lines[:min(len(lines), 3)], "; "))
	}
	return append([]byte("{"), output...), nil
}

// fioOutput is what we use of fio's json+ format.
type fioOutput struct {
	Jobs []struct {
		Error             int
		Milliseconds      float64 `json:"job_runtime"`
		Read, Write, Trim struct {
			Bytes    float64 `json:"io_bytes"`
			Requests uint64  `json:"total_ios"`
			Latency  struct {
				Bins map[uint64]uint64 // counts by nanoseconds
			} `json:"lat_ns"`
		}
	}
}

// read adds up all jobs and directions. Percentiles come from the joined
// histograms, since those of reads and of writes cannot be averaged.
func (r *row) read(output []byte) error {
	var out fioOutput
	if err := json.Unmarshal(output, &out); err != nil {
		return fmt.Errorf("fio's output: %w", err)
	}
	bins := map[uint64]uint64{}
	for _, j := range out.Jobs {
		if j.Error != 0 {
			return fmt.Errorf("fio: %w", syscall.Errno(j.Error))
		}
		seconds, requests := max(j.Milliseconds, 1)/1000, j.Read.Requests+j.Write.Requests+j.Trim.Requests
		r.Requests += requests
		r.IOPS += float64(requests) / seconds
		r.BytesPerSecond += (j.Read.Bytes + j.Write.Bytes + j.Trim.Bytes) / seconds
		for _, direction := range []map[uint64]uint64{j.Read.Latency.Bins, j.Write.Latency.Bins, j.Trim.Latency.Bins} {
			for ns, n := range direction {
				bins[ns] += n
			}
		}
	}
	if r.Requests == 0 {
		return errors.New("fio made no request: check the job's size and offset against the disk")
	}
	r.Latency = latency{quantile(bins, 0.5), quantile(bins, 0.99), quantile(bins, 0.999)}
	return nil
}

// quantile is in microseconds, or 0 for a job that turned latencies off.
func quantile(bins map[uint64]uint64, share float64) float64 {
	var total, seen uint64
	for _, n := range bins {
		total += n
	}
	for _, ns := range slices.Sorted(maps.Keys(bins)) {
		if seen += bins[ns]; float64(seen) >= share*float64(total) {
			return float64(ns) / 1000
		}
	}
	return 0
}
