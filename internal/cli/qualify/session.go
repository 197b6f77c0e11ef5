package qualify

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

const (
	// workers is the least with which queues share registrations.
	workers = 2
	// leastPatience covers a command's timeout and the usual fence after it.
	leastPatience = time.Minute
	// grace lets a load that was told to end finish its requests, before its VM hangs up.
	grace = 2 * time.Second

	pollInterval  = 5 * time.Millisecond
	watchInterval = 100 * time.Millisecond
)

// patience is for any one thing that the target owes us.
func (r *run) patience() time.Duration { return leastPatience + r.NVMe.FenceTime }

// session is the sidecar's stack with one choice of settings. VMs attach to it in turn.
type session struct {
	run *run
	// ctx also ends when the session cannot go on, and its cause says why.
	ctx    context.Context
	cancel context.CancelCauseFunc

	log    *recorder
	rdma   *rdmaclient.Client
	path   *cuttablePath
	host   *nvme.Host
	server *vhostuser.Server

	expectsReconnects atomic.Bool
	serving           sync.WaitGroup
}

// withSession calls f on a new session, and returns what that logged. The session can
// write only if writes is set. f closes the VMs that it attaches.
func (r *run) withSession(ctx context.Context, with settings, writes bool, f func(*session) error) (*recorder, error) {
	s := &session{run: r, log: new(recorder)}
	if _, err := r.checkFree(ctx); err != nil {
		return s.log, err
	}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	defer s.cancel(nil)

	rdma, storage := with.rdmaOptions(r.RDMA), r.NVMe
	rdma.Logger = s.log.logger()
	var err error
	if s.rdma, err = rdmaclient.New(rdma); err != nil {
		return s.log, err
	}
	defer s.rdma.Close()
	s.path = &cuttablePath{Dialer: nvmeof.Transports{RDMA: s.rdma, TCP: with.tcpOptions(r.TCP)}.Dialer(r.Target)}
	storage.ReadOnly, storage.SingleWriter, storage.Name = !writes, nvme.SingleWriterAuto, "vhost-blk-rdma qualify"
	storage.Queues, storage.Memory, storage.Logger = workers, s.rdma, rdma.Logger
	if s.host, err = nvme.Open(ctx, []nvme.Dialer{s.path}, storage); err != nil {
		return s.log, err
	}
	defer s.host.Close()
	if writes && s.host.Info().ReadOnly {
		return s.log, fatal{errors.New("the volume is read-only; leave out --overwrite")}
	}
	s.server, err = vhostuser.NewServer(disk.New(s.host, meter.New(), throttle.New()), vhostuser.Options{
		Logger: rdma.Logger, ReadOnly: !writes, Workers: workers, CPUs: s.rdma.CPUs(),
	})
	if err != nil {
		return s.log, err
	}
	if err = s.supervise(f); writes && !s.settle() {
		r.report.LeftReserved = true
		err = errors.Join(err, r.leftReserved())
	}
	return s.log, err
}

// supervise runs f, and ends it early if the session gets into trouble.
func (s *session) supervise(f func(*session) error) error {
	var watching sync.WaitGroup
	watching.Go(func() {
		for s.ctx.Err() == nil {
			if err := s.trouble(); err != nil {
				s.cancel(err)
			}
			sleep(s.ctx, watchInterval)
		}
	})
	err := f(s)
	if cause := context.Cause(s.ctx); cause != nil && !isCorruption(err) {
		err = cause
	} else if err == nil {
		err = s.trouble()
	}
	s.cancel(nil)
	watching.Wait()
	s.serving.Wait()
	return err
}

// trouble reports what a VM would only notice as a pause.
func (s *session) trouble() error {
	// In this order, since the flag is raised before the reconnect and never lowered.
	status, expected := s.host.Status(), s.expectsReconnects.Load()
	switch path := status.Paths[0]; {
	case status.Writer.Other != "":
		return s.run.inUse(status.Writer.Other)
	case status.Timeouts > 0:
		return errors.New("the target did not answer a command in time; see its log")
	case !expected && (status.Reconnects > 0 || path.State != nvme.StateLive):
		return errors.New("the connection broke by itself: " + s.log.lastError())
	}
	return nil
}

// attach starts a VM, and waits until it may use the volume.
func (s *session) attach(o frontend.Options) (*frontend.VM, error) {
	front, back, err := socketPair()
	if err != nil {
		return nil, err
	}
	// The server is never told to stop: it would keep the volume for its next process.
	// It ends when the VM hangs up.
	ended := make(chan struct{})
	s.serving.Go(func() {
		defer close(ended)
		_ = s.server.ServeConn(context.Background(), back) // it logs its errors
	})
	context.AfterFunc(s.ctx, func() {
		select {
		case <-time.After(grace):
			_, _ = front.CloseWrite(), front.CloseRead()
		case <-ended:
		}
	})
	o.Timeout = s.run.patience()
	vm, err := frontend.Attach(front, o)
	if err != nil {
		return nil, err
	}
	err = s.await("the right to write", func() bool {
		w := s.host.Status().Writer
		return w.State == nvme.WriterHeld || w.Protection == nvme.ProtectionNone
	})
	if err != nil {
		_ = vm.Close()
		return nil, err
	}
	return vm, nil
}

// await polls until done, for as long as the session and our patience last.
func (s *session) await(what string, done func() bool) error {
	for began := time.Now(); !done(); sleep(s.ctx, pollInterval) {
		if s.ctx.Err() != nil {
			return context.Cause(s.ctx)
		} else if time.Since(began) > s.run.patience() {
			return fmt.Errorf("waited %v for %s: %s", s.run.patience(), what, s.log.lastError())
		}
	}
	return nil
}

// settle waits, even after an interruption, until no write of ours can still land. Only
// then does the host give the volume up. It does not wait long for a target that is gone.
func (s *session) settle() (settled bool) {
	began := time.Now()
	for reached := began; time.Since(began) < s.run.patience() && time.Since(reached) < 2*grace; time.Sleep(pollInterval) {
		status := s.host.Status()
		if !slices.ContainsFunc(status.Paths, func(p nvme.PathStatus) bool { return p.State == nvme.StateLive }) {
			continue
		}
		if reached = time.Now(); len(status.Fences) == 0 {
			return true
		}
	}
	return false
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

func socketPair() (a, b *net.UnixConn, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("create a socket pair: %w", err)
	}
	var conns []*net.UnixConn
	for _, fd := range fds {
		file := os.NewFile(uintptr(fd), "vhost-user")
		if conn, failure := net.FileConn(file); failure != nil {
			err = failure
		} else {
			conns = append(conns, conn.(*net.UnixConn))
		}
		_ = file.Close()
	}
	if err != nil {
		for _, conn := range conns {
			_ = conn.Close()
		}
		return nil, nil, fmt.Errorf("create a socket pair: %w", err)
	}
	return conns[0], conns[1], nil
}
