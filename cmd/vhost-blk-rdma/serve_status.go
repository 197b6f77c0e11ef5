package main

import (
	"encoding/json"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// describe gathers the status from the sidecar's parts.
func (s *sidecar) describe(status *control.Status, latencies *meter.Latencies) {
	status.Version, status.LastError = versionText(), control.NewLastError(s.lastError.Get())
	status.Target, status.FrontEnd.State = s.name, vhostuser.StateWaiting
	if s.fabric != nil {
		s.fabric.describe(status)
	}
	server := s.server.Load()
	if server == nil {
		status.State = control.StateConnecting
		return
	}
	info, stats := s.disk.Info(), server.Stats()
	status.Disk = control.Disk{
		Size: info.Size, BlockSize: info.BlockSize, ReadOnly: info.ReadOnly || s.flags.readOnly,
		Serial: s.flags.serial, Identity: info.Identity,
	}
	status.FrontEnd = control.FrontEnd{
		State: stats.State, Problem: stats.Problem, Attached: stats.Attached, Migrating: stats.Migrating, PID: stats.PeerPID,
		Connections: stats.Connections, Rings: stats.Rings, BrokenRings: stats.BrokenRings,
		Workers: stats.Workers, MemoryBytes: stats.MemoryBytes,
	}
	if stats.Problem != "" {
		status.FrontEnd.ProblemSeconds = time.Since(stats.ProblemSince).Seconds()
	}
	if s.fabric == nil {
		status.Writer = s.localWriter(stats.Rings > 0)
	}
	status.Invalid, status.Replayed, status.InFlight = stats.Invalid, stats.Replayed, stats.InFlight
	for op, counts := range stats.Ops {
		status.SetOperation(block.Op(op), counts.Requests, counts.Bytes, counts.Errors, &latencies[op])
	}
}

// localWriter describes a file's lock, which is held while rings run.
func (s *sidecar) localWriter(running bool) control.Writer {
	switch {
	case s.flags.file == "" || s.flags.fabric.volume.singleWriter == "off":
		return control.Writer{Protection: control.ProtectionNone, State: control.WriterIdle}
	case running:
		return control.Writer{Protection: control.ProtectionLock, State: control.WriterHeld}
	}
	return control.Writer{Protection: control.ProtectionLock, State: control.WriterIdle}
}

func (d *fabric) describe(status *control.Status) {
	host := d.host.Status()
	status.Target = d.targetURL(host.Paths).String()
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
	for _, f := range host.Fences {
		status.Fences = append(status.Fences, control.Fence(f))
	}
	if rdma := d.rdma.Status(); len(rdma.Devices) > 0 {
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
