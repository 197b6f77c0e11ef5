package sidecar

import (
	"encoding/json"
	"maps"
	"os"
	"strings"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// Info implements [control.Sidecar].
func (s *Sidecar) Info() control.SidecarInfo {
	return control.SidecarInfo{
		Name: s.options.Name, PID: os.Getpid(), Version: s.options.Version, LogLevel: s.logLevel.String(),
		Disks: len(s.list()), MaxDisks: MaxDisks, SettingsFile: s.options.SettingsFile,
	}
}

// Disks implements [control.Sidecar].
func (s *Sidecar) Disks() (disks []control.DiskInfo) {
	for _, d := range s.list() {
		disks = append(disks, d.info())
	}
	return disks
}

// Disk implements [control.Sidecar].
func (s *Sidecar) Disk(name string) (control.DiskInfo, error) {
	if d := s.find(name); d != nil {
		return d.info(), nil
	}
	return control.DiskInfo{}, notFound(name)
}

func (s *Sidecar) statuses() (all []control.Status) {
	for _, d := range s.list() {
		all = append(all, d.Status())
	}
	return all
}

func (d *Disk) info() control.DiskInfo {
	info := control.DiskInfo{
		Name: d.name, Socket: d.path, Origin: control.OriginSettings, Permanent: d.permanent.Load(),
		Settings: control.Settings{}, Status: d.Status(),
	}
	if maps.Copy(info.Settings, *d.settings.Load()); d.added.Load() {
		info.Origin = control.OriginAPI
	}
	return info
}

// Status implements [control.ServedDisk].
func (d *Disk) Status() control.Status {
	s, throttled := d.sidecar, d.throttle.Stats()
	status := control.Status{
		Name: d.name, Socket: d.path, State: control.StateLive, LastError: control.NewLastError(d.lastError.Get()),
		PID: os.Getpid(), Version: s.options.Version, UptimeSeconds: time.Since(s.began).Seconds(),
		LogLevel: s.logLevel.String(), LogLinesDropped: s.logBuffer.Dropped(),
		Limits: map[string]throttle.Limit{}, Throttled: throttled.Delayed, ThrottledNow: throttled.Waiting,
	}
	if !d.single() {
		status.Sidecar = s.options.Name
	}
	if shared := control.NewLastError(s.lastError.Get()); shared.UnixSeconds > status.LastError.UnixSeconds {
		status.LastError = shared
	}
	for kind, limit := range d.throttle.Limits() {
		if limit.Rate > 0 {
			status.Limits[throttle.Kind(kind).String()] = limit
		}
	}
	if names := d.restartNeeded.Load(); names != nil {
		status.RestartNeeded = *names
	}
	d.describe(&status, d.meter.Latencies())
	status.Jobs, status.SettingsOutdated = d.lastJobs(), d.outdated.Load()
	status.SetOldest(d.meter.Oldest())
	status.SetIncidents(d.meter.Incidents())
	status.Complete()
	return status
}

// describe fills in what the storage and the server know.
func (d *Disk) describe(status *control.Status, latencies *meter.Latencies) {
	status.Target, status.FrontEnd.State = d.spec().target(), vhostuser.StateWaiting
	st := d.storage.Load()
	if st == nil {
		status.State = control.StateConnecting
		if err := d.failure.Load(); err != nil {
			if status.StartError = strings.ReplaceAll((*err).Error(), "\n", "; "); usage.Is(*err) || !onFabric(d.spec().Targets) {
				status.State = control.StateFailed
			}
		}
		return
	}
	fabric := st.fabric()
	if fabric != nil {
		fabric.describe(status)
	}
	server := st.server.Load()
	if server == nil {
		status.State = control.StateConnecting
		return
	}
	info, stats := st.device.Info(), server.Stats()
	status.Disk = control.Disk{
		Size: info.Size, BlockSize: info.BlockSize, ReadOnly: info.ReadOnly || d.spec().ReadOnly,
		Serial: d.spec().Serial, Identity: info.Identity,
	}
	status.FrontEnd = control.FrontEnd{
		State: stats.State, Problem: stats.Problem, Attached: stats.Attached, Migrating: stats.Migrating, PID: stats.PeerPID,
		Connections: stats.Connections, Rings: stats.Rings, BrokenRings: stats.BrokenRings,
		Workers: stats.Workers, MemoryBytes: stats.MemoryBytes,
	}
	if stats.Problem != "" {
		status.FrontEnd.ProblemSeconds = time.Since(stats.ProblemSince).Seconds()
	}
	if status.Checkpoints = st.jobs.Load().Checkpoints(); fabric == nil {
		status.Writer = d.localWriter(stats.Rings > 0)
	}
	status.Invalid, status.Replayed, status.InFlight = stats.Invalid, stats.Replayed, stats.InFlight
	for op, counts := range stats.Ops {
		status.SetOperation(block.Op(op), counts.Requests, counts.Bytes, counts.Errors, &latencies[op])
	}
}

// localWriter describes a file's lock, which is held while rings run.
func (d *Disk) localWriter(running bool) control.Writer {
	switch {
	case d.spec().File == "" || d.spec().shared():
		return control.Writer{Protection: control.ProtectionNone, State: control.WriterIdle}
	case running:
		return control.Writer{Protection: control.ProtectionLock, State: control.WriterHeld}
	}
	return control.Writer{Protection: control.ProtectionLock, State: control.WriterIdle}
}

func (f *fabric) describe(status *control.Status) {
	host := f.host.Status()
	status.Target = f.targetURL(host.Paths).String()
	status.State, status.HostNQN, status.HostID = host.State, host.HostNQN, host.HostID
	status.Volume, status.Durability, status.LateWrites = string(host.Volume), host.Durability, host.LateWrites
	status.Writer, status.Full = control.Writer(host.Writer), host.Full
	status.Oldest = control.Oldest{Seconds: host.Oldest.Seconds, Cause: host.Oldest.Cause, Detail: host.Oldest.Detail}
	status.BytesZeroCopy, status.BytesCopied, status.CopiedByReason = host.BytesZeroCopy, host.BytesCopied, host.CopiedByReason
	status.Commands, status.Stalls, status.StallSeconds = host.Commands, host.Stalls, host.StallSeconds
	status.Retries, status.Timeouts, status.Reconnects = host.Retries, host.Timeouts, host.Reconnects
	status.FencesRaised, status.FenceWaits, status.UnflushedLosses = host.FencesRaised, host.FenceWaits, host.UnflushedLosses
	for _, p := range host.Paths {
		status.Paths = append(status.Paths, control.Path{
			Transport: p.Transport, Address: p.Address, State: p.State, ANA: p.ANA, Active: p.Active,
			Reconnects: p.Reconnects, ControllerID: p.ControllerID, Error: p.Error,
		})
	}
	for _, fence := range host.Fences {
		status.Fences = append(status.Fences, control.Fence(fence))
	}
	if rdma := f.rdma.Status(); len(rdma.Devices) > 0 {
		status.RegMode, status.PinnedBytes = rdma.RegMode, rdma.PinnedBytes
		status.RDMA, _ = json.Marshal(rdma)
	}
}

// peerFile is where a sidecar tells the next one which VM to expect.
func peerFile(socket string) string {
	if socket == "" {
		return ""
	}
	return socket + ".vm"
}
