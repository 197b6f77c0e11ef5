package vhostuser

const (
	// Armed rings are looked at once in sweepEvery passes. A busy worker so hears
	// of them without a system call, and idle ones cost it next to nothing.
	sweepEvery = 16
	// coolAfter is the number of sweeps after which a ring with no request is armed.
	coolAfter = 1024
	// yieldEvery is the number of passes between two calls of thread.yield.
	yieldEvery = 256
	// idleAfter is the number of naps with no news after which a worker sleeps in
	// a way that costs more to wake from, and nothing while it lasts.
	idleAfter = 2
)

// sweep moves rings between hot and armed, for a worker that is not sleeping.
func (w *worker) sweep() {
	if len(w.rings) == 1 && len(w.hot) == 1 {
		return
	}
	if w.pacer.most != PollAlways {
		w.cool(coolAfter)
	}
	for _, r := range w.rings {
		if w.current = r; !r.hot && r.halted == 0 && r.vq.Ready() {
			w.heat(r)
		}
	}
}

// cool arms the hot rings that have been quiet for so many sweeps. It reports
// false if one of those turned out to have a request.
func (w *worker) cool(after int) bool {
	cooled := true
	for i := len(w.hot) - 1; i >= 0; i-- {
		r := w.hot[i]
		if r.quiet++; r.quiet <= after || r.halted == 0 && w.full(r) {
			continue
		}
		if w.current = r; r.halted == 0 && !r.vq.Arm() {
			cooled = false
			continue
		}
		r.hot = false
		w.hot[i] = w.hot[len(w.hot)-1]
		w.hot = w.hot[:len(w.hot)-1]
	}
	return cooled
}

func (w *worker) armRings() (armed bool) {
	defer w.catch()
	return w.cool(0)
}

// sleep waits for a kick, the device or the session.
func (w *worker) sleep() {
	w.thread.yield()
	if !w.armRings() {
		return
	}
	limit := w.queue.Arm()
	if limit <= 0 {
		return
	}
	wait := w.poller.Wait
	if w.naps > 0 {
		wait = w.poller.Nap
	}
	events := wait(limit)
	if len(events) == 0 && w.naps > 0 {
		w.naps--
	}
	// A sleep that a signal ends, as SIGCONT does, reports no event, and a full
	// list may leave the socket's out.
	if len(events) == 0 || len(events) == cap(events) {
		w.checkHangUp()
	}
	for _, event := range events {
		if event.Fd == w.connFD {
			w.checkHangUp()
		}
		if r := w.byKick[eventFD(event.Fd)]; r != nil {
			w.heat(r)
			if r.virgin && r.halted == 0 {
				w.checkShared(r)
			}
		}
	}
}

// checkShared notices a QEMU that has mapped its memory file privately: we then
// see zeroes where the guest sees its ring. QEMU kicks once by itself.
func (w *worker) checkShared(r *ring) {
	defer w.catch()
	w.current = r
	if r.emptyKicks += r.kick.take(); r.emptyKicks > 1 && !r.vq.Ready() {
		r.virgin = false
		w.log.Warn("the guest announces requests that are not there, so it seems that " + problemUnshared)
	}
}
