package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/target"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

const (
	// discoveryTick is how often the paths are compared with the listing while that stays
	// the same. It is also how long a start that knows of a path waits for a silent service.
	discoveryTick = time.Second
	// mostOpens bounds the sets of paths that a start tries.
	mostOpens = 8
	// mostPending bounds a start's wait for services that keep referring to new ones.
	mostPending = 2 * time.Minute
)

// discovery keeps a disk's paths in step with what the discovery services list.
type discovery struct {
	*fabric
	directory *target.Directory
	stop      context.CancelFunc
	stopped   chan struct{}
}

// openDiscovered opens the disk on the paths that are listed or remembered, and goes on
// following the services.
func (d *fabric) openDiscovered(ctx context.Context) (*discovery, error) {
	record, targets := nvme.LoadDiscovery(d.options.StateFile), target.Strings(d.urls)
	// Another --target may be another array, with a subsystem of the same name.
	if slices.ContainsFunc(record.Targets, func(old string) bool { return !slices.Contains(targets, old) }) {
		record = nvme.DiscoveryRecord{}
	}
	d.options.Discovery = record
	d.choice.remember(target.ParseEndpoints(record.Paths...))
	f := &discovery{fabric: d, directory: d.transports.Follow(d.urls, record.Logs, d.options), stopped: make(chan struct{})}
	if err := f.open(ctx); err != nil {
		f.directory.Close()
		return nil, err
	}
	ctx, f.stop = context.WithCancel(context.Background())
	unstored := f.store(f.directory.Listing())
	go f.follow(ctx, unstored)
	return f, nil
}

func (f *discovery) open(ctx context.Context) error {
	tick := time.NewTicker(discoveryTick)
	defer tick.Stop()
	var failure error
	var waited, logged bool
	for opens, start := 0, time.Now(); opens < mostOpens; {
		l := f.directory.Listing()
		switch paths := f.choice.untried(l); {
		case len(paths) > 0 && (waited || !l.Pending):
			f.choice.markTried(paths...)
			err := f.openPaths(ctx, paths)
			if !errors.Is(err, nvme.ErrUnreachable) {
				return err
			}
			failure, opens = cmp.Or(failure, err), opens+1
			continue
		case l.Pending && time.Since(start) < mostPending:
		case failure != nil:
			return errors.Join(failure, l.Problem)
		case !f.options.ConnectLater:
			return f.explainNoPaths(l)
		case !logged:
			f.options.Logger.Warn("discovery failed; retrying", zap.Error(f.explainNoPaths(l)))
			logged = true
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-tick.C:
			waited = true
		case <-f.directory.Changed():
		}
	}
	return failure
}

func (f *discovery) explainNoPaths(l target.Listing) error {
	switch {
	case len(l.Paths) > 0:
		return fmt.Errorf("the target lists only RDMA paths to %s: %w", f.options.Subsystem, rdmaclient.ErrNoDevice)
	case l.Problem != nil:
		return l.Problem
	}
	return fmt.Errorf("the target lists no path to %s for this host; see what it lists with: %s discover %v", f.options.Subsystem, program, f.urls[0].Endpoint())
}

// follow logs each kind of trouble when it begins, and not again while it lasts.
func (f *discovery) follow(ctx context.Context, unstored error) {
	defer close(f.stopped)
	tick := time.NewTicker(discoveryTick)
	defer tick.Stop()
	log := f.options.Logger
	for troubled, warned := false, false; ; {
		l := f.directory.Listing()
		if l.Problem != nil && !troubled {
			log.Warn("discovery may miss paths; keeping the known ones, and retrying", zap.Error(l.Problem))
		} else if l.Problem == nil && troubled {
			log.Info("discovery works again")
		}
		if unstored != nil && !warned {
			log.Warn("cannot remember the paths, so a restart may need the discovery service", zap.Error(unstored))
		}
		troubled, warned = l.Problem != nil, unstored != nil
		f.changePaths(l)
		unstored = f.store(l)
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		case <-f.directory.Changed():
		}
	}
}

// changePaths leaves what the host refuses to the next call. A path that has been removed
// takes up room until it is closed.
func (f *discovery) changePaths(l target.Listing) {
	f.choosing.Lock()
	defer f.choosing.Unlock()
	add, drop := f.choice.plan(f.host.Status().Paths, l, time.Now())
	for _, u := range add {
		if f.host.AddPath(f.transports.Dialer(u)) == nil {
			f.choice.markTried(u)
			f.options.Logger.Info("discovery added a path", zap.Stringer("url", u))
		}
	}
	for _, u := range drop {
		if f.host.RemovePath(u.Transport, u.Address()) == nil {
			f.options.Logger.Info("discovery removed a path", zap.Stringer("url", u))
		}
	}
}

func (f *discovery) store(l target.Listing) error {
	f.choosing.Lock()
	paths := f.choice.worthRemembering(f.host.Status().Paths)
	f.choosing.Unlock()
	return f.host.StoreDiscovery(nvme.DiscoveryRecord{Targets: target.Strings(f.urls), Paths: target.Strings(paths), Logs: l.Logs})
}

// close must precede the host's.
func (f *discovery) close() {
	f.stop()
	<-f.stopped
	f.directory.Close()
}
