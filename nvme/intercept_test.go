package nvme

import "time"

// catch keeps a command that has arrived from running, and returns a function that
// runs it. It returns nil if the target has none with that opcode.
func (l *link) catch(opcode uint8) (run func()) {
	for _, c := range l.conns {
		for _, a := range c.pending {
			if !a.done && a.entry.Opcode() == opcode {
				a.done = true
				return func() {
					a.done = false
					c.execute(a)
				}
			}
		}
	}
	return nil
}

// intercept waits for a command to catch.
func (b *bed) intercept(l *link, opcode uint8) (run func()) {
	b.t.Helper()
	caught := func() bool {
		run = l.catch(opcode)
		return run != nil
	}
	if !b.runUntil(time.Minute, caught) {
		b.t.Fatalf("no command %#x arrived at %s: %v", opcode, l.name, b.failure)
	}
	return run
}

// leaveGhost has a write acknowledged while its first attempt is still in the target.
func (n *node) leaveGhost(value byte) (land func()) {
	n.t.Helper()
	req := filled(0, value)
	land = n.strand(req)
	n.links[0].cut()
	n.completes(req, time.Second)
	return land
}

// outlasts wants a new write to wait for so long, and to survive the old one that lands then.
func (n *node) outlasts(d time.Duration, land func()) {
	n.t.Helper()
	req := n.send(filled(0, 'n'))
	n.waits(req, d)
	land()
	n.completes(req, takeoverLimit())
	n.wantBlock('n')
}
