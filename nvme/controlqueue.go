package nvme

import (
	"context"
	"slices"
	"time"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// controlCommands is how many a control queue has outstanding.
const controlCommands = 3

// controlQueue is a controller's I/O queue for the host's own commands: those for
// reservations, probes of the target's disk, and the flush at a hand-over. Any
// goroutine posts them, and the path's control loop runs them.
type controlQueue struct {
	host *Host
	conn Conn

	posted []*controlCommand // guarded by Host.mu

	calls []call // by slot
	open  [controlCommands]*controlCommand
}

func newControlQueue(h *Host, conn Conn) *controlQueue {
	return &controlQueue{host: h, conn: conn, calls: make([]call, conn.Limits().Size-1)}
}

type controlCommand struct {
	entry    spec.SQE
	data     []byte
	limit    time.Duration // after which the controller is dropped
	deadline instant

	// Guarded by Host.mu.
	done bool
	err  error
}

// post starts a command on a controller that has a control queue. It needs h.mu.
func (h *Host) post(c *controller, limit time.Duration, e spec.SQE, data []byte) *controlCommand {
	if c.lost != nil {
		return &controlCommand{done: true, err: errLost}
	}
	defer c.path.sleeper.Wake()
	return c.control.post(limit, e, data)
}

// post needs Host.mu.
func (q *controlQueue) post(limit time.Duration, e spec.SQE, data []byte) *controlCommand {
	cmd := &controlCommand{entry: e, data: data, limit: limit, deadline: after(q.host.sys.Now(), limit)}
	q.posted = append(q.posted, cmd)
	return cmd
}

// runControl posts a command and waits for it.
func (h *Host) runControl(c *controller, limit time.Duration, e spec.SQE, data []byte) error {
	h.mu.Lock()
	cmd := h.post(c, limit, e, data)
	h.mu.Unlock()
	if err := h.waitFor(context.Background(), func() instant { return when(cmd.done) }); err != nil {
		return err
	}
	return cmd.err
}

// pump moves commands and completions, and returns when it is next due.
func (q *controlQueue) pump(aq *adminQueue, now instant) instant {
	aq.poll(q.conn, q.calls)
	due := never
	for slot := range q.calls {
		c := &q.calls[slot]
		if c.over {
			_, err := c.finish()
			q.end(slot, err)
		}
		if q.open[slot] == nil && aq.broken == nil {
			if q.open[slot] = q.next(); q.open[slot] != nil {
				c.start(slot, q.conn, q.open[slot].entry, q.open[slot].data)
			}
		}
		if cmd := q.open[slot]; cmd != nil && aq.broken == nil {
			if c.send(); now >= cmd.deadline {
				aq.broken = commandTimeout(cmd.limit)
			}
			due = min(due, cmd.deadline)
		}
	}
	return due
}

func (q *controlQueue) next() *controlCommand {
	q.host.mu.Lock()
	defer q.host.mu.Unlock()
	if len(q.posted) == 0 {
		return nil
	}
	cmd := q.posted[0]
	q.posted = slices.Delete(q.posted, 0, 1)
	return cmd
}

func (q *controlQueue) end(slot int, err error) {
	q.host.mu.Lock()
	defer q.host.mu.Unlock()
	q.open[slot].done, q.open[slot].err = true, err
	q.open[slot] = nil
	q.host.wakeWatchers()
}

// failAll ends the commands of a controller that was lost and closed. It needs Host.mu.
func (q *controlQueue) failAll() {
	for _, cmd := range append(q.posted, q.open[:]...) {
		if cmd != nil {
			cmd.done, cmd.err = true, errLost
		}
	}
}
