package qualify

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// benchMemory holds the buffers of any load, and is soon pinned.
const benchMemory = 4 * units.MiB

var (
	oneAtATime = bench.Options{Depth: 1, BlockSize: 4 * units.KiB}
	// compared are the loads that all settings are measured under. The second is how a
	// Linux guest reads a file.
	compared = []bench.Options{
		{Depth: 32, BlockSize: 4 * units.KiB},
		{Depth: 8, BlockSize: 128 * units.KiB, Sequential: true, Scatter: true},
	}
)

// loadsFor gives the default settings every load.
func loadsFor(with settings, writes bool) []bench.Options {
	if with != defaults {
		return compared
	}
	loads := append([]bench.Options{oneAtATime}, compared...)
	if writes {
		for _, load := range loads {
			load.WritePercent = 100
			loads = append(loads, load)
		}
	}
	return loads
}

// alternatives lists the settings that differ from the default ones in one respect, and
// that have been verified. The modes locked and cache are left out: once memory is
// pinned, they move data as direct does.
func alternatives(cases []Case) (all []settings) {
	usual := cases[0]
	verified := func(mode, protection string, noListKeys bool) bool {
		return slices.ContainsFunc(cases[1:], func(c Case) bool {
			return c.Result == Passed && !c.wholePages && c.RegMode == mode && c.Protection == protection && c.settings.noListKeys == noListKeys
		})
	}
	for _, mode := range []rdmaclient.Mode{rdmaclient.ODP, rdmaclient.ImplicitODP, rdmaclient.Bounce} {
		if usual.RegMode != string(mode) && verified(string(mode), usual.Protection, false) {
			all = append(all, settings{mode: mode})
		}
	}
	if region := rdmaclient.ProtectRegion; usual.Protection != string(region) && verified(usual.RegMode, string(region), false) {
		all = append(all, settings{protect: region})
	}
	if usual.RegMode != string(rdmaclient.Bounce) && verified(usual.RegMode, usual.Protection, false) {
		all = append(all, settings{copy: rdmaclient.CopyAvoid})
	}
	if usual.ListKeys && verified(usual.RegMode, usual.Protection, true) {
		all = append(all, settings{noListKeys: true})
	}
	return all
}

func (r *run) measureAll(ctx context.Context) error {
	if r.overRDMA() {
		dir := os.DirFS(fmt.Sprintf("/sys/class/infiniband/%s/ports/%d/hw_counters", r.device.Name, r.report.Port))
		before := readCounters(dir)
		defer func() { r.report.Counters = risen(before, readCounters(dir)) }()
	}
	all := append([]settings{defaults}, alternatives(r.report.Cases)...)
	for i, with := range all {
		r.say("Measuring %d of %d, %s\n", i+1, len(all), settingsName(with.String()))
		loads := loadsFor(with, r.Overwrite)
		_, err := r.withSession(ctx, with, r.Overwrite, func(s *session) error {
			for _, load := range loads {
				m, err := s.measure(load)
				if err != nil {
					return err
				}
				m.settings, m.Settings = with, with.String()
				r.report.Measurements = append(r.report.Measurements, m)
			}
			return nil
		})
		if err != nil {
			return fmt.Errorf("measure %s: %w", settingsName(with.String()), err)
		}
	}
	return nil
}

func (s *session) measure(o bench.Options) (Measurement, error) {
	o.Queues, o.Threads, o.Regions, o.Offset, o.Memory = 1, 1, 1, spared, benchMemory
	o.BlockSize, o.Duration, o.Timeout = max(o.BlockSize, uint64(s.run.volume.BlockSize)), s.run.Duration, s.run.patience()
	load, err := bench.NewLoadThrough(s.attach, o)
	if err != nil {
		return Measurement{}, err
	}
	defer load.Close()
	// The warm-up registers the buffers, and is kept out of the counters.
	if err := load.Measure(s.ctx, 0, o.Duration/4); err != nil {
		return Measurement{}, err
	}
	if err := s.await("guest memory to be registered", func() bool { return s.rdma.Status().PendingChunks == 0 }); err != nil {
		return Measurement{}, err
	}
	warmUp, before := load.Take(), s.host.Status()
	if err := load.Measure(s.ctx, 0, o.Duration); err != nil {
		return Measurement{}, err
	}
	after := s.host.Status()
	m := Measurement{
		Load: loadName(o), Result: load.Take(),
		BytesZeroCopy: after.BytesZeroCopy - before.BytesZeroCopy, BytesCopied: after.BytesCopied - before.BytesCopied,
	}
	if failed := warmUp.Errors + m.Result.Errors; failed > 0 {
		return m, fmt.Errorf("%d %s failed: %s", failed, m.Load, s.log.lastError())
	}
	return m, context.Cause(s.ctx)
}

func loadName(o bench.Options) string {
	order, verb := "random", "reads"
	if o.Scatter {
		order = "scattered"
	}
	if o.WritePercent > 0 {
		verb = "writes"
	}
	return fmt.Sprintf("%s %s %s, depth %d", units.FormatSize(o.BlockSize), order, verb, o.Depth)
}

// readCounters reads a folder in which the driver has a file for each.
func readCounters(dir fs.FS) map[string]uint64 {
	counters := map[string]uint64{}
	entries, _ := fs.ReadDir(dir, ".")
	for _, entry := range entries {
		text, _ := fs.ReadFile(dir, entry.Name())
		if n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil {
			counters[entry.Name()] = n
		}
	}
	return counters
}

func risen(before, after map[string]uint64) map[string]uint64 {
	rises := map[string]uint64{}
	for name, was := range before {
		if after[name] > was {
			rises[name] = after[name] - was
		}
	}
	return rises
}
