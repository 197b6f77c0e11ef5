package control

// Metric describes one metric. Each has the label "disk" besides its own.
type Metric struct {
	Name, Type, Help string
	Labels           []string
	read             func(*Status, sink)
}

const (
	counter   = "counter"
	gauge     = "gauge"
	histogram = "histogram"
)

// Metrics lists all but those of the Go runtime and the process.
var Metrics = []Metric{
	labeled(gauge, "info", "Always 1. The labels describe the disk.", func(s *Status, k sink) {
		k.value(1, s.Target, s.RegMode, s.Version)
	}, "target", "reg_mode", "version"),
	oneOf("state", "1 for the state that the storage is in, 0 for the others.", "state",
		func(s *Status) string { return s.State }, StateLive, StateDegraded, StateStuck, StateConnecting, StateWaiting, StateFailed),
	single(gauge, "healthy", "1 if status finds no problem.", func(s *Status) float64 { return truth(s.Healthy) }),
	single(gauge, "oldest_request_seconds", "Age of the oldest open request, or 0 below a second.", func(s *Status) float64 { return s.Oldest.Seconds }),
	oneOf("stuck", "1 for what a request has been waiting for, once that is 10 s old, and 0 for the others.", "cause", func(s *Status) string {
		if !s.Oldest.Stuck {
			return ""
		}
		return s.Oldest.Cause
	}, causes...),
	single(counter, "slow_requests_total", "Requests that took 100 ms or more.", func(s *Status) uint64 { return s.SlowRequests }),
	single(gauge, "last_error_timestamp_seconds", "Unix time of the last error, or 0.", func(s *Status) float64 { return s.LastError.UnixSeconds }),
	single(counter, "log_lines_dropped_total", "Log lines lost because standard error was full or closed.", func(s *Status) uint64 { return s.LogLinesDropped }),
	single(gauge, "size_bytes", "Size of the disk.", func(s *Status) uint64 { return s.Disk.Size }),
	single(gauge, "attached", "1 while a VM holds the socket.", func(s *Status) float64 { return truth(s.FrontEnd.Attached) }),
	single(counter, "connections_total", "Front ends that have attached.", func(s *Status) uint64 { return s.FrontEnd.Connections }),
	single(gauge, "refused", "1 while a VM is not served: it is refused or held, a ring could not start, or it has not reconnected.", func(s *Status) float64 { return truth(s.FrontEnd.Problem != "") }),
	single(gauge, "refused_seconds", "Time since that began; 0 otherwise.", func(s *Status) float64 { return s.FrontEnd.ProblemSeconds }),
	single(gauge, "broken_rings", "Virtqueues stopped as corrupt.", func(s *Status) int { return s.FrontEnd.BrokenRings }),

	oneOf("writer_state", "1 for the state of the right to write the volume, 0 for the others.", "state",
		func(s *Status) string { return s.Writer.State }, WriterIdle, WriterWaiting, WriterHeld, WriterLost),
	oneOf("writer_protection", "1 for what keeps other writers out, 0 for the others.", "protection",
		func(s *Status) string { return s.Writer.Protection }, ProtectionReservation, ProtectionLock, ProtectionNone),
	single(gauge, "writer_blocked", "1 while a running VM's I/O is held for want of the right to write.", func(s *Status) float64 { return truth(s.Writer.Problem != "") }),
	oneOf("durability", "1 for the way in which writes become durable on a target, 0 for the others.", "mode",
		func(s *Status) string { return s.Durability }, "no-cache", "fua", "flush", "writeback"),

	byOperation("requests_total", "Requests that have ended.", func(o *Operation) uint64 { return o.Requests }),
	byOperation("bytes_total", "Bytes of the requests that succeeded.", func(o *Operation) uint64 { return o.Bytes }),
	byOperation("errors_total", "Requests that storage failed.", func(o *Operation) uint64 { return o.Errors }),
	labeled(histogram, "request_duration_seconds", "Time from fetch to completion, waits for limits included.", func(s *Status, k sink) {
		for name, o := range s.Operations {
			k.histogram(&o.Histogram, name)
		}
	}, "op"),
	single(counter, "invalid_requests_total", "Requests refused as malformed, out of range or not allowed.", func(s *Status) uint64 { return s.Invalid }),
	single(counter, "replayed_requests_total", "Requests taken over from an earlier process.", func(s *Status) uint64 { return s.Replayed }),
	single(gauge, "requests_in_flight", "Requests open now.", func(s *Status) uint64 { return s.InFlight }),
	single(counter, "throttled_requests_total", "Requests that a limit has delayed.", func(s *Status) uint64 { return s.Throttled }),
	labeled(gauge, "limit", "A limit that is set, in requests or bytes per second.", func(s *Status, k sink) {
		for name, l := range s.Limits {
			k.value(float64(l.Rate), name)
		}
	}, "kind"),

	single(counter, "zero_copy_bytes_total", "Bytes that moved with no copy by the sidecar.", func(s *Status) uint64 { return s.BytesZeroCopy }),
	labeled(counter, "copied_bytes_total", "Bytes that the sidecar copied.", func(s *Status, k sink) {
		for reason, n := range s.CopiedByReason {
			k.value(float64(n), reason)
		}
	}, "reason"),
	single(gauge, "pinned_bytes", "Memory pinned for RDMA.", func(s *Status) uint64 { return s.PinnedBytes }),

	single(counter, "commands_total", "NVMe I/O commands sent.", func(s *Status) uint64 { return s.Commands }),
	single(counter, "stalls_total", "Requests that waited for room in a target's queue.", func(s *Status) uint64 { return s.Stalls }),
	single(counter, "stall_seconds_total", "Time for which any request waited for such room, summed over workers.", func(s *Status) float64 { return s.StallSeconds }),
	single(counter, "retries_total", "Commands sent again.", func(s *Status) uint64 { return s.Retries }),
	single(counter, "timeouts_total", "Commands that ran into the I/O timeout.", func(s *Status) uint64 { return s.Timeouts }),
	byPath(gauge, "path_up", "1 while the path is connected.", func(p Path) float64 { return truth(p.State == StateLive) }),
	byPath(gauge, "path_active", "1 while I/O takes the path.", func(p Path) float64 { return truth(p.Active) }),
	byPath(counter, "reconnects_total", "Connections made again.", func(p Path) float64 { return float64(p.Reconnects) }),
	single(gauge, "fences_active", "Fences that stand now.", func(s *Status) int { return len(s.Fences) }),
	single(counter, "fences_raised_total", "Fences put around writes of unknown fate.", func(s *Status) uint64 { return s.FencesRaised }),
	single(counter, "fence_waits_total", "Writes that waited for a fence.", func(s *Status) uint64 { return s.FenceWaits }),
	single(counter, "unflushed_losses_total", "Controllers lost with writes in their cache.", func(s *Status) uint64 { return s.UnflushedLosses }),

	labeled(gauge, "job_state", "1 for the state of the disk's newest job of a kind, 0 for the others.", func(s *Status, k sink) {
		for _, job := range s.Jobs {
			for _, state := range []string{JobRunning, JobDone, JobFailed, JobCanceled} {
				k.value(truth(job.State == state), job.Kind, state)
			}
		}
	}, "kind", "state"),
	byJob("job_done_bytes", "Bytes that this job has served, checked or copied in its present phase.", func(j Job) uint64 { return j.DoneBytes }),
	byJob("job_total_bytes", "Bytes that it has to.", func(j Job) uint64 { return j.TotalBytes }),
	byJob("job_scratch_bytes", "Old data that it has copied aside.", func(j Job) uint64 { return j.ScratchBytes }),
	labeled(gauge, "checkpoints", "Checkpoints in each state.", func(s *Status, k sink) {
		counts := map[string]float64{CheckpointPending: 0, CheckpointValid: 0, CheckpointUnconfirmed: 0, CheckpointBroken: 0}
		for _, c := range s.Checkpoints {
			counts[c.State]++
		}
		for state, n := range counts {
			k.value(n, state)
		}
	}, "state"),
}

func labeled(kind, name, help string, read func(*Status, sink), labels ...string) Metric {
	return Metric{"vhost_blk_rdma_" + name, kind, help, labels, read}
}

func single[N int | uint64 | float64](kind, name, help string, get func(*Status) N) Metric {
	return labeled(kind, name, help, func(s *Status, k sink) { k.value(float64(get(s))) })
}

func oneOf(name, help, label string, get func(*Status) string, values ...string) Metric {
	return labeled(gauge, name, help, func(s *Status, k sink) {
		for _, value := range values {
			k.value(truth(get(s) == value), value)
		}
	}, label)
}

func byOperation(name, help string, get func(*Operation) uint64) Metric {
	return labeled(counter, name, help, func(s *Status, k sink) {
		for name, o := range s.Operations {
			k.value(float64(get(&o)), name)
		}
	}, "op")
}

func byPath(kind, name, help string, get func(Path) float64) Metric {
	return labeled(kind, name, help, func(s *Status, k sink) {
		for _, p := range s.Paths {
			k.value(get(p), p.Transport, p.Address)
		}
	}, "transport", "address")
}

func byJob(name, help string, get func(Job) uint64) Metric {
	return labeled(gauge, name, help, func(s *Status, k sink) {
		for _, job := range s.Jobs {
			k.value(float64(get(job)), job.Kind)
		}
	}, "kind")
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
