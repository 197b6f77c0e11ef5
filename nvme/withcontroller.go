package nvme

import (
	"context"
	"fmt"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// withController connects one controller, runs f on it and leaves.
func withController(ctx context.Context, sys system, d Dialer, opts Options, progress func(string), f func(*adminQueue) error) error {
	settings, err := opts.resolve()
	if err != nil {
		return err
	}
	return withControllerAs(ctx, sys, d, settings, initiator{hostID: settings.hostID}, progress, f)
}

func withControllerAs(ctx context.Context, sys system, d Dialer, settings *settings, as initiator, progress func(string), f func(*adminQueue) error) error {
	sleeper, err := sys.NewSleeper()
	if err != nil {
		return err
	}
	defer sleeper.Close()
	defer context.AfterFunc(ctx, sleeper.Wake)()
	s := &adminQueue{settings: settings, sys: sys, dialer: d, sleeper: sleeper, interrupted: ctx.Err, initiator: as}
	defer s.close()
	defer s.shutDown()
	if err := s.open(progress); err != nil {
		return err
	}
	return f(s)
}

// Probe goes through every step of reaching a namespace on one path, without
// reading or writing it. It calls progress with a line for each step that worked.
func Probe(ctx context.Context, d Dialer, opts Options, progress func(step string)) (info block.Info, err error) {
	err = withController(ctx, newRealSystem(), d, opts, progress, func(s *adminQueue) error {
		c, err := s.newController(s.selector())
		if err != nil {
			return err
		}
		progress(fmt.Sprintf("namespace %d has %d bytes in blocks of %d, and is %v on this path", c.ns.id, c.ns.Size, c.ns.BlockSize, c.ana))
		queues, err := s.requestQueues(s.Queues)
		if err != nil {
			return err
		}
		if err := s.addIOQueue(c); err != nil {
			return err
		}
		progress(fmt.Sprintf("an I/O queue takes %d commands; a fence would last %v", len(c.ioQueues[0].commands), c.fenceTime))
		info = c.info(queues)
		return c.closeQueues()
	})
	return info, err
}
