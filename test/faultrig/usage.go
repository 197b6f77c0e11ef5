package faultrig

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// Usage is what a sidecar holds.
type Usage struct {
	Descriptors, Goroutines, Mappings int
	PinnedKiB, HeapKiB, AnonymousKiB  int
}

// Usage measures the sidecar, after a garbage collection.
func (d *Disk) Usage() Usage {
	d.t.Helper()
	proc := fmt.Sprintf("/proc/%d/", d.PID())
	descriptors, err := os.ReadDir(proc + "fd")
	d.Must(err)
	read := func(name string) string {
		text, err := os.ReadFile(proc + name)
		d.Must(err)
		return string(text)
	}
	number := func(text, label string) int {
		match := regexp.MustCompile(label + `\s*(\d+)`).FindStringSubmatch(text)
		if match == nil {
			d.t.Fatalf("no %q in:\n%s", label, text)
		}
		n, _ := strconv.Atoi(match[1])
		return n
	}
	return Usage{
		Descriptors:  len(descriptors),
		Goroutines:   number(d.profile("goroutine?debug=1"), "profile: total"),
		Mappings:     strings.Count(read("maps"), "\n"),
		PinnedKiB:    number(read("status"), "VmPin:"),
		HeapKiB:      number(d.profile("heap?debug=1&gc=1"), "# HeapAlloc =") >> 10,
		AnonymousKiB: number(read("status"), "RssAnon:"),
	}
}

func (d *Disk) profile(name string) string {
	d.t.Helper()
	client := http.Client{Timeout: rig.Patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			return net.Dial("unix", d.Socket+control.Suffix)
		},
	}}
	response, err := client.Get("http://sidecar/debug/pprof/" + name)
	d.Must(err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	d.Must(err)
	return string(text)
}

// ExpectNoGrowth returns the usage, once it is back to what it was. Descriptors,
// goroutines and pins must be so exactly. Memory and mappings have room for the
// runtime's threads and spare heap.
func (d *Disk) ExpectNoGrowth(before Usage) Usage {
	d.t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(200 * time.Millisecond) {
		now := d.Usage()
		if now.Descriptors <= before.Descriptors && now.Goroutines <= before.Goroutines &&
			now.PinnedKiB <= before.PinnedKiB && now.Mappings <= before.Mappings+48 &&
			now.HeapKiB <= before.HeapKiB+2<<10 && now.AnonymousKiB <= before.AnonymousKiB+16<<10 {
			return now
		}
		if time.Now().After(deadline) {
			d.t.Fatalf("the sidecar grew from %+v to %+v", before, now)
		}
	}
}

// UsageOf is [Disk.Usage] for a sidecar whose VM is not ours.
func UsageOf(t testing.TB, sidecar *rig.Sidecar) Usage {
	t.Helper()
	return (&Disk{Sidecar: sidecar, t: t}).Usage()
}
