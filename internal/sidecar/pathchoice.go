package sidecar

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// rotateEvery is how long paths get to connect while others wait for room.
const rotateEvery = 10 * time.Second

// pathChoice decides which of the listed paths a disk has, and gives way to the operator.
// Its URLs end after the port. It does no I/O, and has no lock.
type pathChoice struct {
	hasRDMA func() bool

	named          []nvmeof.URL // by --target
	added, removed map[nvmeof.URL]bool
	// remembered are the last process's paths. Those that are neither listed nor named are
	// tried only until some path works.
	remembered []nvmeof.URL

	listed    []nvmeof.URL // at the last plan
	worked    map[nvmeof.URL]bool
	tried     map[nvmeof.URL]int // the turn in which each became a path
	turn      int
	rotatedAt time.Time
}

func newPathChoice(targets []nvmeof.URL, hasRDMA func() bool) *pathChoice {
	c := &pathChoice{
		hasRDMA: hasRDMA, added: map[nvmeof.URL]bool{}, removed: map[nvmeof.URL]bool{},
		worked: map[nvmeof.URL]bool{}, tried: map[nvmeof.URL]int{},
	}
	for _, u := range targets {
		c.named = append(c.named, u.Endpoint())
	}
	return c
}

func (c *pathChoice) remember(paths []nvmeof.URL) {
	c.remembered = paths[:min(len(paths), nvme.MaxPaths)]
}

// override notes that the operator has added a path, or removed it.
func (c *pathChoice) override(u nvmeof.URL, added bool) { c.added[u], c.removed[u] = added, !added }

func (c *pathChoice) markTried(paths ...nvmeof.URL) {
	c.turn++
	for _, u := range paths {
		c.tried[u] = c.turn
	}
}

func (c *pathChoice) pinned(u nvmeof.URL) bool { return c.added[u] || slices.Contains(c.named, u) }

// candidates lists the paths that this host could use, other than those to skip. First
// come those that have waited longest for a turn, and among them the named and the remembered.
func (c *pathChoice) candidates(listed []nvmeof.URL, unlistedToo bool, skip func(nvmeof.URL) bool) (urls []nvmeof.URL) {
	hasRDMA, seen := sync.OnceValue(c.hasRDMA), map[nvmeof.URL]bool{}
	for _, u := range slices.Concat(c.named, c.remembered, listed) {
		if seen[u] || skip(u) || c.removed[u] {
			continue
		}
		seen[u] = true
		// A --target need not be a path: it may lead only to a discovery service.
		known := slices.Contains(c.remembered, u) && (unlistedToo || c.pinned(u)) || slices.Contains(listed, u)
		if known && (u.Transport != nvmeof.RDMA || hasRDMA()) {
			urls = append(urls, u)
		}
	}
	slices.SortStableFunc(urls, func(a, b nvmeof.URL) int { return cmp.Compare(c.tried[a], c.tried[b]) })
	return urls
}

// untried returns the next paths to open the disk with.
func (c *pathChoice) untried(l nvmeof.Listing) []nvmeof.URL {
	wasTried := func(u nvmeof.URL) bool { return c.tried[u] != 0 }
	urls := c.candidates(l.Paths, false, wasTried)
	if len(urls) == 0 {
		urls = c.candidates(l.Paths, true, wasTried)
	}
	return urls[:min(len(urls), nvme.MaxPaths)]
}

// plan compares the disk's paths with a listing.
func (c *pathChoice) plan(paths []nvme.PathStatus, l nvmeof.Listing, now time.Time) (add, drop []nvmeof.URL) {
	has := map[nvmeof.URL]bool{}
	var unlisted, neverWorked []nvmeof.URL
	var anyWorks, keptWorks bool
	for _, p := range paths {
		u := pathURL(p)
		listed := slices.Contains(l.Paths, u)
		has[u], c.worked[u] = true, c.worked[u] || p.State == nvme.StateLive
		anyWorks, keptWorks = anyWorks || usable(p), keptWorks || usable(p) && (listed || c.pinned(u))
		switch {
		case p.State == nvme.StateFailed && listed && !slices.Contains(c.listed, u):
			add = append(add, u) // it was given up, and its node is back
		case c.pinned(u):
		case !listed:
			unlisted = append(unlisted, u)
		case !c.worked[u] && p.Error != "":
			neverWorked = append(neverWorked, u)
		}
	}
	if keptWorks {
		c.remembered = slices.DeleteFunc(c.remembered, func(u nvmeof.URL) bool { return !c.pinned(u) })
	}
	if keptWorks && len(l.Paths) > 0 && !l.Pending {
		drop = unlisted
	}

	// What the operator has removed leaves room for what the operator adds.
	room := nvme.MaxPaths - len(paths)
	for _, u := range l.Paths {
		if c.removed[u] {
			room--
		}
	}
	waiting := c.candidates(l.Paths, !anyWorks, func(u nvmeof.URL) bool { return has[u] })
	room = min(max(room, 0), len(waiting))
	add, waiting = append(add, waiting[:room]...), waiting[room:]
	if keptWorks || room > 0 || len(waiting) == 0 || c.rotatedAt.IsZero() {
		c.rotatedAt = now
	} else if now.Sub(c.rotatedAt) >= rotateEvery {
		down := slices.DeleteFunc(unlisted, func(u nvmeof.URL) bool {
			return slices.ContainsFunc(paths, func(p nvme.PathStatus) bool { return pathURL(p) == u && p.State == nvme.StateLive })
		})
		drop, c.rotatedAt = append(down, neverWorked...), now
		drop = drop[:min(len(drop), len(waiting))]
	}

	c.listed = l.Paths
	maps.DeleteFunc(c.worked, func(u nvmeof.URL, _ bool) bool { return !has[u] })
	maps.DeleteFunc(c.tried, func(u nvmeof.URL, _ int) bool { return !has[u] && !slices.Contains(l.Paths, u) })
	return add, drop
}

// worthRemembering leaves out the paths that the operator has added, which the file of changes keeps.
func (c *pathChoice) worthRemembering(paths []nvme.PathStatus) (urls []nvmeof.URL) {
	for _, p := range paths {
		if u := pathURL(p); !c.added[u] {
			urls = append(urls, u)
		}
	}
	for _, u := range c.remembered {
		if !c.removed[u] && !slices.Contains(urls, u) {
			urls = append(urls, u)
		}
	}
	return urls
}

// usable tells whether a path could carry I/O.
func usable(p nvme.PathStatus) bool {
	return p.State == nvme.StateLive && p.Error == "" && (p.Active || strings.HasSuffix(p.ANA, "optimized") || p.ANA == "")
}

func pathURL(p nvme.PathStatus) nvmeof.URL {
	u, _ := nvmeof.ParseAddress(p.Transport + "://" + p.Address)
	return u
}
