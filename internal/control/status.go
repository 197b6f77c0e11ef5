// Package control lets an operator see and steer a running sidecar: the control
// socket and its client, the search for sidecars on a host, and metrics.
//
// Control sockets speak HTTP. One lies beside each disk's vhost-user socket, and a sidecar
// with a settings file in sections has one of its own. openapi.yaml describes the routes.
package control

import (
	"cmp"
	"encoding/json"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
)

// The states of a disk's storage. The last two stand in for a sidecar that gives
// no answer.
const (
	StateLive       = "live"
	StateDegraded   = "degraded"
	StateConnecting = "connecting"
	StateWaiting    = "waiting"
	StateStuck      = "stuck"
	StateFailed     = "failed"
	StateStopped    = "stopped"
	StateUnknown    = "unknown"
)

// Status is one reading of a disk. Counters run from the start of the process.
// The doc tags are the text of the reference manual.
type Status struct {
	Name     string   `json:"name" doc:"The name of the disk's section, or else its socket's file name without .sock"`
	Sidecar  string   `json:"sidecar" doc:"The name of the sidecar; empty for a disk that the sidecar's flags describe"`
	Socket   string   `json:"socket" doc:"Path of the vhost-user socket"`
	State    string   `json:"state" doc:"Of the storage: live, degraded, stuck, connecting, waiting or failed. Without an answer: stopped or unknown"`
	Full     bool     `json:"full" doc:"Whether writes wait for space on the target (--on-enospc wait)"`
	Healthy  bool     `json:"healthy" doc:"Whether there is no problem"`
	Problems []string `json:"problems" doc:"What is wrong, in words"`

	StartError string `json:"start_error" doc:"Why the disk has not started, in a sidecar that goes on without it"`

	Oldest       Oldest     `json:"oldest" doc:"The request that has been open longest"`
	LastError    LastError  `json:"last_error" doc:"The last error, which may be long past"`
	SlowRequests uint64     `json:"slow_requests" doc:"Requests that took 100 ms or more"`
	Incidents    []Incident `json:"incidents" doc:"The latest requests that were slow or failed, oldest first"`

	PID           int     `json:"pid" doc:"Process ID of the sidecar"`
	Version       string  `json:"version" doc:"Its version"`
	UptimeSeconds float64 `json:"uptime_seconds" doc:"Time since it started"`
	LogLevel      string  `json:"log_level" doc:"Least level that it logs"`

	LogLinesDropped uint64   `json:"log_lines_dropped" doc:"Log lines lost because standard error was full or closed"`
	RestartNeeded   []string `json:"restart_needed" doc:"Settings that the last reload found edited, and that take effect only at a restart"`

	Target   string   `json:"target" doc:"The URL of the first target that has not been removed, else of the first path; or the file"`
	HostNQN  string   `json:"host_nqn" doc:"The name that targets know this host by"`
	HostID   string   `json:"host_id" doc:"The host ID that this sidecar's connections use"`
	Disk     Disk     `json:"disk" doc:"The disk as the guest sees it"`
	FrontEnd FrontEnd `json:"front_end" doc:"The VM's side"`

	Volume     string `json:"volume" doc:"The namespace's identifier, as a URL takes it; empty if it has none"`
	Writer     Writer `json:"writer" doc:"The right to write the volume"`
	Durability string `json:"durability" doc:"How writes become durable on a target: no-cache, fua, flush (before each is acknowledged) or writeback (when the guest flushes)"`
	LateWrites string `json:"late_writes" doc:"What keeps a write that timed out from landing on newer data: drain (the target) or timer (a timed fence)"`

	Requests   uint64               `json:"requests" doc:"Requests that have ended"`
	Errors     uint64               `json:"errors" doc:"Requests that storage failed"`
	Invalid    uint64               `json:"invalid" doc:"Requests refused as malformed, out of range or not allowed"`
	Replayed   uint64               `json:"replayed" doc:"Requests taken over from an earlier process"`
	InFlight   uint64               `json:"in_flight" doc:"Requests open now"`
	Operations map[string]Operation `json:"operations" doc:"By operation: read, write, flush, discard, write_zeroes"`

	RegMode        string            `json:"reg_mode" doc:"How guest memory is registered; none without RDMA or before a VM attaches"`
	BytesZeroCopy  uint64            `json:"bytes_zero_copy" doc:"Bytes that moved to or from a target with no copy by the sidecar"`
	BytesCopied    uint64            `json:"bytes_copied" doc:"Bytes that the sidecar copied"`
	CopiedByReason map[string]uint64 `json:"copied_by_reason" doc:"Those by reason: policy, unregistered, stale, unaligned, cheaper, digest"`
	PinnedBytes    uint64            `json:"pinned_bytes" doc:"Memory pinned for RDMA"`

	Commands        uint64  `json:"commands" doc:"NVMe I/O commands sent"`
	Stalls          uint64  `json:"stalls" doc:"Requests that waited for room in a target's queue"`
	StallSeconds    float64 `json:"stall_seconds" doc:"Time for which any did, summed over workers"`
	Retries         uint64  `json:"retries" doc:"Commands sent again"`
	Timeouts        uint64  `json:"timeouts" doc:"Commands that ran into --io-timeout"`
	Reconnects      uint64  `json:"reconnects" doc:"Connections made again, on all paths"`
	FencesRaised    uint64  `json:"fences_raised" doc:"Fences put around writes of unknown fate"`
	FenceWaits      uint64  `json:"fence_waits" doc:"Writes that waited for a fence"`
	UnflushedLosses uint64  `json:"unflushed_losses" doc:"Controllers lost with writes in their cache, under --cache writeback"`
	Paths           []Path  `json:"paths" doc:"The ways to the target"`
	Fences          []Fence `json:"fences" doc:"The fences that stand now"`

	Limits       map[string]throttle.Limit `json:"limits" doc:"The limits that are set, by the name of their flag"`
	Throttled    uint64                    `json:"throttled" doc:"Requests that a limit has delayed"`
	ThrottledNow uint64                    `json:"throttled_now" doc:"Requests that wait for a limit now"`

	Jobs             []Job        `json:"jobs" doc:"The disk's newest backup and its newest move in this process, the older first"`
	Checkpoints      []Checkpoint `json:"checkpoints" doc:"The changed-block maps, oldest first"`
	SettingsOutdated bool         `json:"settings_outdated" doc:"Whether the disk's settings still name a volume that it was moved away from"`

	RDMA json.RawMessage `json:"rdma,omitempty" doc:"Devices, self-test verdicts and registrations, for diagnosis; its fields may change"`
}

// Disk describes what is served.
type Disk struct {
	Size      uint64 `json:"size" doc:"In bytes"`
	BlockSize uint32 `json:"block_size" doc:"Logical block size in bytes"`
	ReadOnly  bool   `json:"read_only" doc:"Whether writes are refused"`
	Serial    string `json:"serial" doc:"As given by --serial"`
	Identity  string `json:"identity" doc:"What tells this disk from every other"`
}

// FrontEnd describes the VM's connection.
type FrontEnd struct {
	State          string  `json:"state" doc:"One of waiting (no VM), attached (paused or not booted), running, stopping, held (may have migrated away), refused"`
	Problem        string  `json:"problem" doc:"Why the VM is not served: it is refused or held, a ring could not start, or it has not reconnected"`
	ProblemSeconds float64 `json:"problem_seconds" doc:"Time since that began; 0 without a problem"`
	Attached       bool    `json:"attached" doc:"Whether a VM holds the socket"`
	Migrating      bool    `json:"migrating" doc:"Whether dirty pages are being logged"`
	PID            int     `json:"pid" doc:"Process ID of the VM, if known"`
	Connections    uint64  `json:"connections" doc:"Front ends that have attached"`
	Rings          int     `json:"rings" doc:"Virtqueues that run"`
	BrokenRings    int     `json:"broken_rings" doc:"Virtqueues stopped as corrupt"`
	Workers        int     `json:"workers" doc:"Threads that serve them"`
	MemoryBytes    uint64  `json:"memory_bytes" doc:"Guest memory that is mapped"`
}

// Operation counts the requests of one kind.
type Operation struct {
	Requests uint64  `json:"requests" doc:"Requests that have ended"`
	Bytes    uint64  `json:"bytes" doc:"Bytes of those that succeeded"`
	Errors   uint64  `json:"errors" doc:"Requests that failed"`
	Latency  Latency `json:"latency" doc:"From fetch to completion, waits for limits included"`
	// Histogram is for top and the metrics, and is left out of what status prints.
	Histogram meter.Histogram `json:"histogram,omitzero" doc:"-"`
}

// Latency sums up a histogram.
type Latency struct {
	Mean float64 `json:"mean_seconds" doc:"Mean"`
	P50  float64 `json:"p50_seconds" doc:"Median"`
	P99  float64 `json:"p99_seconds" doc:"99th percentile"`
	P999 float64 `json:"p999_seconds" doc:"99.9th percentile"`
}

// Path is one way to the target.
type Path struct {
	Transport    string `json:"transport" doc:"rdma or tcp"`
	Address      string `json:"address" doc:"The target's host and port"`
	State        string `json:"state" doc:"One of connecting, live, failed"`
	ANA          string `json:"ana" doc:"The target's word on this path to the namespace"`
	Active       bool   `json:"active" doc:"Whether I/O takes this path"`
	Reconnects   uint64 `json:"reconnects" doc:"Connections made again"`
	ControllerID uint16 `json:"controller_id" doc:"The target's number for the connection"`
	Error        string `json:"error" doc:"Why the path is down"`
}

// Fence holds back writes to a range.
type Fence struct {
	Offset           uint64  `json:"offset" doc:"Start of the range in bytes"`
	Length           uint64  `json:"length" doc:"Its length in bytes"`
	RemainingSeconds float64 `json:"remaining_seconds" doc:"Time until it expires"`
	Unconfirmed      bool    `json:"unconfirmed" doc:"Whether it cannot expire yet, because the target has not answered or drained the write"`
}

// SetOperation records one operation's counters, and adds them to the totals.
func (s *Status) SetOperation(op block.Op, requests, bytes, errors uint64, h *meter.Histogram) {
	if s.Operations == nil {
		s.Operations = map[string]Operation{}
	}
	s.Operations[op.String()] = Operation{requests, bytes, errors, Latency{
		Mean: h.Seconds() / float64(max(h.Count(), 1)),
		P50:  h.Quantile(0.5).Seconds(),
		P99:  h.Quantile(0.99).Seconds(),
		P999: h.Quantile(0.999).Seconds(),
	}, *h}
	s.Requests += requests
	s.Errors += errors
}

// DropHistograms leaves the summaries alone in the JSON form.
func (s *Status) DropHistograms() {
	for name, op := range s.Operations {
		op.Histogram = meter.Histogram{}
		s.Operations[name] = op
	}
}

// Answered tells a sidecar's own status from the stand-in for one.
func (s *Status) Answered() bool { return s.State != StateStopped && s.State != StateUnknown }

// LivePaths counts the paths that are connected.
func (s *Status) LivePaths() (n int) {
	for _, p := range s.Paths {
		if p.State == StateLive {
			n++
		}
	}
	return n
}

// Complete fills in what follows from the other fields, and makes the empty lists.
func (s *Status) Complete() {
	s.Name = cmp.Or(s.Name, Name(s.Socket))
	if s.Oldest.Stuck && (s.State == StateLive || s.State == StateDegraded) {
		s.State = StateStuck
	}
	s.Problems = append(append([]string{}, s.Problems...), s.problems()...)
	s.Healthy = len(s.Problems) == 0
	s.Paths, s.Fences = append([]Path{}, s.Paths...), append([]Fence{}, s.Fences...)
	s.Jobs, s.Checkpoints = append([]Job{}, s.Jobs...), append([]Checkpoint{}, s.Checkpoints...)
	s.Incidents = append([]Incident{}, s.Incidents...)
	s.RestartNeeded = append([]string{}, s.RestartNeeded...)
	if s.RegMode == "" {
		s.RegMode = "none"
	}
	if s.Operations == nil {
		s.Operations = map[string]Operation{}
	}
	if s.CopiedByReason == nil {
		s.CopiedByReason = map[string]uint64{}
	}
	if s.Limits == nil {
		s.Limits = map[string]throttle.Limit{}
	}
}
