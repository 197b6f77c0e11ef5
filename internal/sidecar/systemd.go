package sidecar

import (
	"context"
	"os"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

const (
	// startPatience is how long systemd is kept waiting for storage.
	startPatience = 3 * time.Second
	// StartingSuffix names the file beside the socket that a failed start leaves.
	StartingSuffix = ".starting"
)

// serviceStart tells systemd when the units that follow this one may start.
//
// libvirt is ordered after every disk, since that is the only way to stop it before
// them. So a disk reports its start as done after startPatience even if it cannot
// serve yet; its own VM then waits in the socket's backlog. After a failed start it
// does so at once, or a few disks that keep failing would always have one starting.
type serviceStart struct {
	mark  string // empty outside systemd
	timer *time.Timer
}

func beginServiceStart(socket string) *serviceStart {
	s, patience := new(serviceStart), startPatience
	if os.Getenv("NOTIFY_SOCKET") != "" && socket != "" {
		s.mark = socket + StartingSuffix
		if file, err := os.OpenFile(s.mark, os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			_ = file.Close()
		} else if os.IsExist(err) {
			patience = 0
		}
	}
	notify("STATUS=Waiting for storage")
	s.timer = time.AfterFunc(patience, func() { notify(daemon.SdNotifyReady) })
	return s
}

// succeeded says that the disk can serve.
func (s *serviceStart) succeeded() {
	s.timer.Stop()
	s.unmark()
	notify(daemon.SdNotifyReady + "\nSTATUS=")
}

// end leaves the mark of a start that failed, but not of one that was stopped.
func (s *serviceStart) end(ctx context.Context) {
	s.timer.Stop()
	if ctx.Err() != nil {
		s.unmark()
	}
}

func (s *serviceStart) unmark() {
	if s.mark != "" {
		_ = os.Remove(s.mark)
		s.mark = ""
	}
}

func notify(state string) { _, _ = daemon.SdNotify(false, state) }
