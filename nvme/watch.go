package nvme

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// Linux's target frees a controller only when its last command has ended, and refuses
// an I/O queue for an unknown controller in other words than one for a known controller.
// So the host can ask whether the writes of a lost controller may still land.

// watchedQueue is the queue that is asked for. It carries no command, so the target can
// close it at once, whatever its disk is holding up.
const watchedQueue = 1

// controllerRef names a controller beyond the life of its process.
type controllerRef struct {
	// Path is empty if that address may lead to another server now.
	Path   string `json:"path"`
	Number uint16 `json:"id"`
}

func (c *controller) ref() controllerRef { return controllerRef{c.path.String(), c.number} }

// watch is the controllers that a fence's writes were sent to. It is guarded by Host.mu.
type watch struct {
	left      []controllerRef // not known to be freed
	lingering []controllerRef // last seen waiting for a command to end
	// A standby that has taken over an address does not know the controller either. So
	// these count as freed only once a report through their path has shown our key.
	unknown []controllerRef
}

// newWatch returns nil if there is nothing to watch.
func newWatch(controllers []controllerRef) *watch {
	if len(controllers) == 0 {
		return nil
	}
	return &watch{left: slices.Clone(controllers)}
}

func (w *watch) over() bool    { return w != nil && len(w.left) == 0 }
func (w *watch) lingers() bool { return w != nil && len(w.lingering) > 0 }

func (w *watch) controllers() []controllerRef {
	if w == nil {
		return nil
	}
	return slices.Clone(w.left)
}

// sighting is what the target says of a controller.
type sighting uint8

const (
	// unclear leaves the fence to its timer: the target has not noticed the loss yet, or
	// has given the controller's number to another.
	unclear   sighting = iota
	lingering          // it has lost its queues, and waits for a command to end
	unknown            // it has been freed, or this is another server
)

func (w *watch) note(ref controllerRef, seen sighting) {
	same := func(other controllerRef) bool { return other == ref }
	w.lingering = slices.DeleteFunc(w.lingering, same)
	switch {
	case !slices.Contains(w.left, ref):
	case seen == unknown:
		w.unknown = append(slices.DeleteFunc(w.unknown, same), ref)
	case seen == lingering:
		w.unknown, w.lingering = slices.DeleteFunc(w.unknown, same), append(w.lingering, ref)
	}
}

// forgetPaths leaves the target no way to end the fence early. It can still prolong it.
func (w *watch) forgetPaths() {
	w.unknown = nil
	for _, refs := range [][]controllerRef{w.left, w.lingering} {
		for i := range refs {
			refs[i].Path = ""
		}
	}
}

// lookFor sends a Connect that cannot succeed, because its queue is too large.
func (aq *adminQueue) lookFor(number uint16) (sighting, error) {
	conn, err := aq.dial(QueueSpec{ID: watchedQueue, ControllerID: number, Size: controlCommands + 1, Descriptors: 1, Control: true})
	if err != nil {
		return unclear, err
	}
	defer conn.Close()
	defer conn.Detach()
	data := spec.ConnectData(aq.initiator.hostID, number, aq.Subsystem, aq.HostNQN)
	result, err := aq.doWithin(aq.KeepAlive, conn, spec.Connect(watchedQueue, math.MaxUint16+1, 0), data)
	switch field, inData := spec.RefusedField(result); {
	case !hasStatus(err, spec.StatusConnectParameter):
		return unclear, optional(err)
	case inData && field == spec.ConnectControllerAt:
		return unknown, nil
	case !inData && field == spec.ConnectQueueSizeAt:
		return lingering, nil
	}
	return unclear, nil
}

// watched lists the watches of the fences, and the controllers in them. It needs h.mu.
func (h *Host) watched() (watches []*watch, refs []controllerRef) {
	for i := range h.fences {
		if w := h.fences[i].watch; w != nil && !slices.Contains(watches, w) {
			watches = append(watches, w)
			for _, ref := range w.left {
				if !slices.Contains(refs, ref) {
					refs = append(refs, ref)
				}
			}
		}
	}
	return watches, refs
}

// noteSighting needs h.mu. Numbers are reused, so it applies only to the watches that
// there were before the question was asked.
func (h *Host) noteSighting(watches []*watch, ref controllerRef, seen sighting) {
	for _, w := range watches {
		w.note(ref, seen)
	}
	h.editFences(func(f *fence) { f.unconfirmed = f.unconfirmed || f.watch.lingers() })
	h.publish()
}

// followWatches draws conclusions from the live controllers. It needs h.mu.
func (h *Host) followWatches() {
	watches, _ := h.watched()
	for _, w := range watches {
		for _, p := range h.paths {
			if c := p.controller; c != nil && c.lost == nil && c.showedKey && len(w.unknown) > 0 {
				freed := func(ref controllerRef) bool { return ref.Path == p.String() && slices.Contains(w.unknown, ref) }
				w.left = slices.DeleteFunc(w.left, freed)
			}
		}
		if h.unreachableSince == never && h.livePath(controllerRef{}) == nil {
			w.lingering = nil // nobody can be asked any more, so the timer decides
		}
	}
}

// noteKeyShown is for a controller whose server has a key of ours. It needs h.mu.
func (h *Host) noteKeyShown(c *controller) {
	if c.showedKey || c.lost != nil {
		return
	}
	if c.showedKey = true; c.watch != nil && c.id != h.doubled && !slices.Contains(c.watch.left, c.ref()) {
		c.watch, h.recordStale = newWatch([]controllerRef{c.ref()}), true
	}
	h.publish()
}

// noteKeyMissing is for a controller whose server has no key of ours. It has rebooted, or
// is another server, which would pass for the first once we have registered there.
// If it had c's very key before, two servers may have that from now on.
func (h *Host) noteKeyMissing(c *controller, hadKey bool) error {
	h.mu.Lock()
	if hadKey {
		h.doubled = c.id
	}
	watches, _ := h.watched()
	for _, p := range h.paths {
		if other := cmp.Or(p.controller, p.joining); other != nil && (other != c || hadKey) && other.watch != nil {
			other.showedKey, watches = false, append(watches, other.watch)
		}
	}
	changed := false
	for _, w := range watches {
		changed = changed || slices.ContainsFunc(w.left, func(ref controllerRef) bool { return ref.Path != "" })
		w.forgetPaths()
	}
	h.recordStale = h.recordStale || changed
	h.mu.Unlock()
	return h.saveUnless(func(record) bool { return !h.recordStale })
}

// lookForControllers asks about each watched controller, through the path that via
// chooses under h.mu, if it chooses one.
func (h *Host) lookForControllers(sleeper sleeper, via func(controllerRef) *path) {
	h.mu.Lock()
	watches, refs := h.watched()
	as := h.initiator
	h.mu.Unlock()
	for _, ref := range refs {
		h.mu.Lock()
		p := via(ref)
		if p == nil {
			h.mu.Unlock()
			continue
		}
		live := p.controller
		h.mu.Unlock()
		s := &adminQueue{settings: h.settings, sys: h.sys, dialer: p.dialer, sleeper: sleeper, interrupted: p.leaving, initiator: as}
		seen, err := s.lookFor(ref.Number)
		if err != nil {
			continue
		}
		if seen == unknown && p.String() != ref.Path {
			seen = unclear // this path may lead to another server
		}
		if seen == unknown && live != nil {
			// So may a new connection, if the name has moved. That one lacks the live controller too.
			if other, err := s.lookFor(live.number); err != nil || other != unclear {
				seen = unclear
			}
		}
		h.mu.Lock()
		h.noteSighting(watches, ref, seen)
		h.mu.Unlock()
	}
}

// lookForOwn comes before a path connects, while no other path has taken over the
// number of its last controller.
func (p *path) lookForOwn() {
	h := p.host
	h.mu.Lock()
	watches, _ := h.watched()
	for _, w := range watches {
		w.unknown = slices.DeleteFunc(w.unknown, func(ref controllerRef) bool { return ref.Path == p.String() })
	}
	h.mu.Unlock()
	h.lookForControllers(p.sleeper, func(ref controllerRef) *path {
		if ref.Path == p.String() {
			return p
		}
		return nil
	})
	// After a crash all paths start at once, and this one could take another's old number.
	if h.change(func() { p.looked = true }); len(watches) > 0 {
		_ = h.waitOn(context.Background(), p.sleeper, func() instant {
			return min(h.started+lookTime, when(h.closing || !slices.ContainsFunc(h.paths, func(other *path) bool { return !other.looked })))
		})
	}
}

// lookTime is how long a new process lets its slower paths catch up.
const lookTime = 250 * time.Millisecond

// livePath prefers the controller's own. It needs h.mu.
func (h *Host) livePath(ref controllerRef) (best *path) {
	for _, p := range h.paths {
		if c := p.controller; c != nil && c.lost == nil && showsControllers(c.identity) && (best == nil || p.String() == ref.Path) {
			best = p
		}
	}
	return best
}

// watchLoop asks about lost controllers for as long as their fences stand.
func (h *Host) watchLoop(s sleeper) {
	const firstPeriod = 50 * time.Millisecond
	var newest *watch
	for next, period := instant(0), firstPeriod; ; {
		closing := false
		_ = h.waitOn(context.Background(), s, func() instant {
			watches, refs := h.watched()
			if closing = h.closing; closing || len(refs) == 0 || h.livePath(refs[0]) == nil {
				return when(closing)
			}
			if last := watches[len(watches)-1]; last != newest {
				newest, next, period = last, 0, firstPeriod
			}
			if slices.ContainsFunc(h.paths, func(p *path) bool { return !p.tried }) {
				return max(next, h.started+lookTime) // a controller that is being set up looks like one that lingers
			}
			return next
		})
		if closing {
			return
		}
		h.lookForControllers(s, h.livePath)
		next, period = h.sys.Now()+period, min(2*period, probePeriod)
	}
}

// inReach lists the controllers that may have writes with no fence yet, or none if
// one of them cannot be watched. It needs h.mu.
func (h *Host) inReach() (refs []controllerRef) {
	for _, p := range h.paths {
		switch c := cmp.Or(p.controller, p.joining); {
		case c == nil:
		case c.watch != nil:
			refs = append(refs, c.watch.left...)
		default:
			return nil
		}
	}
	return refs
}
