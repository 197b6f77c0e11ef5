package nvmeof

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// mostListed bounds the paths that are kept of one service's log.
const mostListed = 128

// Directory follows the discovery services at some addresses, and those that they refer
// to, for the ways to one subsystem. What a service listed last stands while the service
// is down or lists nothing, since one that is starting up has an empty log.
type Directory struct {
	transports Transports
	options    nvme.Options
	roots      []URL
	changed    chan struct{}
	running    sync.WaitGroup

	mu       sync.Mutex
	services []*service // roots first
	closed   bool
}

// service is one discovery controller. Directory.mu guards its fields.
type service struct {
	address          URL
	paths, referrals []URL
	pending          bool  // its first attempt has not ended
	problem          error // why it does not answer
	leftOut          error
	stop             context.CancelFunc // nil until it is watched
}

// Listing is a directory's state at one moment. Its URLs end after the port.
type Listing struct {
	Paths []URL
	Logs  []nvme.DiscoveryLog
	// Pending is set while some service has neither answered nor failed.
	Pending bool
	// Problem is about the services that do not answer, and the entries that were left out.
	Problem error
}

// Follow starts a directory for [nvme.Options.Subsystem]. Until a service answers, its
// log is the one in remembered, if any.
func (t Transports) Follow(addresses []URL, remembered []nvme.DiscoveryLog, opts nvme.Options) *Directory {
	opts.Logger = nil // the disk's own connections say all that there is about the host's name and keys
	d := &Directory{transports: t, options: opts, changed: make(chan struct{}, 1)}
	for _, u := range addresses {
		d.roots = appendNew(d.roots, u.Endpoint())
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, log := range remembered[:min(len(remembered), mostServices)] {
		for _, address := range ParseEndpoints(log.Service) {
			s := &service{address: address}
			s.take(ParseEndpoints(log.Paths...), ParseEndpoints(log.Referrals...))
			d.services = append(d.services, s)
		}
	}
	d.followReferrals()
	return d
}

// Changed is signalled when the listing may have changed.
func (d *Directory) Changed() <-chan struct{} { return d.changed }

// Listing may be called from any goroutine.
func (d *Directory) Listing() (l Listing) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range d.services {
		l.Paths, l.Pending = appendNew(l.Paths, s.paths...), l.Pending || s.pending
		l.Logs = append(l.Logs, nvme.DiscoveryLog{Service: s.address.String(), Paths: Strings(s.paths), Referrals: Strings(s.referrals)})
		if problem := cmp.Or(s.problem, s.leftOut); problem != nil {
			l.Problem = errors.Join(l.Problem, fmt.Errorf("%v: %w", s.address, problem))
		}
	}
	return l
}

// Close ends the connections.
func (d *Directory) Close() {
	d.mu.Lock()
	d.closed = true
	for _, s := range d.services {
		s.stop()
	}
	d.mu.Unlock()
	d.running.Wait()
}

// followReferrals watches just the services that the roots lead to. It needs d.mu.
func (d *Directory) followReferrals() {
	old, reached := d.services, slices.Clone(d.roots)
	d.services = nil
	for n := 0; n < min(len(reached), mostServices); n++ {
		s := &service{address: reached[n]}
		if i := slices.IndexFunc(old, func(known *service) bool { return known.address == s.address }); i >= 0 {
			s = old[i]
			old = slices.Delete(old, i, i+1)
		}
		if s.stop == nil {
			ctx, stop := context.WithCancel(context.Background())
			s.stop, s.pending = stop, true
			d.running.Go(func() { d.watch(ctx, s) })
		}
		d.services, reached = append(d.services, s), appendNew(reached, s.referrals...)
	}
	for _, s := range old {
		if s.stop != nil {
			s.stop()
		}
	}
}

func (d *Directory) watch(ctx context.Context, s *service) {
	dialer := d.transports.Dialer(s.address)
	for ctx.Err() == nil {
		err := nvme.WatchDiscovery(ctx, dialer, d.options, func(entries []nvme.DiscoveryEntry) {
			entries = slices.DeleteFunc(entries, func(e nvme.DiscoveryEntry) bool { return !e.Referral && e.Subsystem != d.options.Subsystem })
			paths, referrals, leftOut := d.transports.readEntries(entries, s.address)
			d.update(s, func() {
				if s.problem, s.leftOut = nil, nil; len(paths) == 0 {
					s.leftOut = leftOut
				}
				s.take(paths, referrals)
			})
		})
		d.update(s, func() { s.problem = err })
		select {
		case <-ctx.Done():
		case <-time.After(cmp.Or(d.options.ReconnectDelay, nvme.DefaultReconnectDelay)):
		}
	}
}

// update applies the result of an attempt to read a log.
func (d *Directory) update(s *service, apply func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return
	}
	apply()
	s.pending = false
	d.followReferrals()
	select {
	case d.changed <- struct{}{}:
	default:
	}
}

// take replaces what the service has listed, but not with nothing.
func (s *service) take(paths, referrals []URL) {
	if len(paths)+len(referrals) > 0 {
		s.referrals = firstEndpoints(referrals, mostServices)
	}
	if len(paths) > 0 {
		// Of very many paths, those on a host that is known to answer are the likeliest to work.
		near := slices.DeleteFunc(slices.Clone(paths), func(u URL) bool { return u.Host != s.address.Host })
		s.paths = firstEndpoints(append(near, paths...), mostListed)
	}
}

func firstEndpoints(urls []URL, most int) (endpoints []URL) {
	for i := 0; i < len(urls) && len(endpoints) < most; i++ {
		endpoints = appendNew(endpoints, urls[i].Endpoint())
	}
	return endpoints
}
