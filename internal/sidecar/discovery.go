package sidecar

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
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
	directory *nvmeof.Directory
	stop      context.CancelFunc
	stopped   chan struct{}
}

// openDiscovered opens the disk on the paths that are listed or remembered, and goes on
// following the services.
func (f *fabric) openDiscovered(ctx context.Context) (*discovery, error) {
	record, targets := nvme.LoadDiscovery(f.options.StateFile), nvmeof.Strings(f.urls)
	// Another --target may be another array, with a subsystem of the same name.
	if slices.ContainsFunc(record.Targets, func(old string) bool { return !slices.Contains(targets, old) }) {
		record = nvme.DiscoveryRecord{}
	}
	f.options.Discovery = new(record)
	f.choice.remember(slices.Concat(f.restored, nvmeof.ParseEndpoints(record.Paths...)))
	dis := &discovery{fabric: f, directory: f.transports.Follow(f.urls, record.Logs, f.options), stopped: make(chan struct{})}
	if err := dis.open(ctx); err != nil {
		dis.directory.Close()
		return nil, err
	}
	ctx, dis.stop = context.WithCancel(context.Background())
	unstored := dis.store(dis.directory.Listing())
	go dis.follow(ctx, unstored)
	return dis, nil
}

func (dis *discovery) open(ctx context.Context) error {
	tick := time.NewTicker(discoveryTick)
	defer tick.Stop()
	var failure error
	var waited, logged bool
	for opens, start := 0, time.Now(); opens < mostOpens; {
		l := dis.directory.Listing()
		switch paths := dis.choice.untried(l); {
		case len(paths) > 0 && (waited || !l.Pending):
			dis.choice.markTried(paths...)
			err := dis.openPaths(ctx, paths)
			if !errors.Is(err, nvme.ErrUnreachable) {
				return err
			}
			failure, opens = cmp.Or(failure, err), opens+1
			continue
		case l.Pending && time.Since(start) < mostPending:
		case failure != nil:
			return errors.Join(failure, l.Problem)
		case !dis.options.ConnectLater:
			return dis.explainNoPaths(l)
		case !logged:
			dis.options.Logger.Warn("discovery failed; retrying", zap.Error(dis.explainNoPaths(l)))
			logged = true
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-tick.C:
			waited = true
		case <-dis.directory.Changed():
		}
	}
	return failure
}

func (dis *discovery) explainNoPaths(l nvmeof.Listing) error {
	switch {
	case len(l.Paths) > 0:
		return fmt.Errorf("the target lists only RDMA paths to %s: %w", dis.options.Subsystem, rdmaclient.ErrNoDevice)
	case l.Problem != nil:
		return l.Problem
	}
	return fmt.Errorf("the target lists no path to %s for this host; see what it lists with: %s discover %v", dis.options.Subsystem, program, dis.urls[0].Endpoint())
}

// follow logs each kind of trouble when it begins, and not again while it lasts.
func (dis *discovery) follow(ctx context.Context, unstored error) {
	defer close(dis.stopped)
	tick := time.NewTicker(discoveryTick)
	defer tick.Stop()
	log := dis.options.Logger
	for troubled, warned := false, false; ; {
		l := dis.directory.Listing()
		if l.Problem != nil && !troubled {
			log.Warn("discovery may miss paths; keeping the known ones, and retrying", zap.Error(l.Problem))
		} else if l.Problem == nil && troubled {
			log.Info("discovery works again")
		}
		if unstored != nil && !warned {
			log.Warn("cannot remember the paths, so a restart may need the discovery service", zap.Error(unstored))
		}
		troubled, warned = l.Problem != nil, unstored != nil
		dis.changePaths(l)
		unstored = dis.store(l)
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		case <-dis.directory.Changed():
		}
	}
}

// changePaths leaves what the host refuses to the next call. A path that has been removed
// takes up room until it is closed.
func (dis *discovery) changePaths(l nvmeof.Listing) {
	dis.choosing.Lock()
	defer dis.choosing.Unlock()
	add, drop := dis.choice.plan(dis.host.Status().Paths, l, time.Now())
	for _, u := range add {
		if dis.host.AddPath(dis.transports.Dialer(u)) == nil {
			dis.choice.markTried(u)
			dis.options.Logger.Info("discovery added a path", zap.Stringer("url", u))
		}
	}
	for _, u := range drop {
		if dis.host.RemovePath(u.Transport, u.Address()) == nil {
			dis.options.Logger.Info("discovery removed a path", zap.Stringer("url", u))
		}
	}
}

func (dis *discovery) store(l nvmeof.Listing) error {
	dis.choosing.Lock()
	paths := dis.choice.worthRemembering(dis.host.Status().Paths)
	dis.choosing.Unlock()
	return dis.host.StoreDiscovery(nvme.DiscoveryRecord{Targets: nvmeof.Strings(dis.urls), Paths: nvmeof.Strings(paths), Logs: l.Logs})
}

// close must precede the host's.
func (dis *discovery) close() {
	dis.stop()
	<-dis.stopped
	dis.directory.Close()
}
