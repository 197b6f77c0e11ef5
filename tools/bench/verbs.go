package main

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// verbsLoop exchanges the messages of NVMe reads between two queue pairs of one thread, with
// no ring, no target and no window. It shows the most that the lab's device can carry.
type verbsLoop struct {
	host, target verbs.QueuePair
	message      verbs.SGE
	data         verbs.SendWR
	open         int
}

func (s *session) bareVerbs() *backend {
	b := s.newBackend(bare)
	b.how = func(s *session, _ *backend, load bench.Options) (gauge, error) {
		if load.WritePercent > 0 { // which travel in their capsules
			load.BlockSize = 0
		}
		return openVerbsLoop(s.ctx, load)
	}
	return b
}

func openVerbsLoop(ctx context.Context, load bench.Options) (g gauge, err error) {
	const commandBytes, capsuleBytes = 64, 4096
	memory, err := unix.Mmap(-1, 0, 2*int(load.BlockSize)+2*capsuleBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return g, err
	}
	endpoint, err := verbs.System().Resolve(ctx, verbs.Route{Destination: netip.AddrPortFrom(netip.MustParseAddr(labAddress), 4420), Timeout: patience})
	if err != nil {
		return g, err
	}
	defer endpoint.Close()
	device, err := verbs.System().Open(endpoint.Device().Name)
	if err != nil {
		return g, err
	}
	ports, err := device.Ports()
	region, registerErr := device.Register(memory, verbs.LocalWrite|verbs.RemoteWrite)
	if err := cmp.Or(err, registerErr); err != nil {
		return g, err
	}
	path := verbs.Path{Port: ports[0].Number, MTU: ports[0].MTU}
	for _, gid := range ports[0].GIDs {
		if gid.Value.Unmap().String() == labAddress {
			path.GIDIndex = gid.Index
		}
	}
	base, size := verbs.Address(memory), uint32(load.BlockSize)
	l := &verbsLoop{message: verbs.SGE{Addr: base + 2*load.BlockSize, Length: commandBytes, Key: region.LocalKey}}
	if l.data = (verbs.SendWR{Op: verbs.OpWrite, Addr: base + load.BlockSize, Key: region.RemoteKey, Count: 1}); size == 0 {
		l.message.Length += capsuleBytes
	}
	l.data.SGEs[0] = verbs.SGE{Addr: base, Length: size, Key: region.LocalKey}
	if l.host, l.target, err = device.Loopback(ctx, path, verbs.QueueSize{Sends: 8 * load.Depth, Receives: load.Depth, SGEs: 1}); err != nil {
		return g, err
	}
	var requests int
	var took time.Duration
	return gauge{
		turn: func(warmup, duration time.Duration) error {
			_, err := l.run(load.Depth, warmup)
			began := time.Now()
			n, measureErr := l.run(load.Depth, duration)
			requests, took = requests+n, took+time.Since(began)
			return cmp.Or(err, measureErr)
		},
		take: func() (values, error) {
			defer func() { requests, took = 0, 0 }()
			return values{"iops": float64(requests) / took.Seconds()}, nil
		},
		close: func() error {
			return errors.Join(l.host.Close(), l.target.Close(), device.Deregister(region), device.Close(), unix.Munmap(memory))
		},
	}, nil
}

func (l *verbsLoop) run(depth int, duration time.Duration) (requests int, err error) {
	const received = 1
	receive := []verbs.Receive{{ID: received, SGE: l.message}}
	command := verbs.SendWR{Op: verbs.OpSend, Flags: verbs.Signaled, Count: 1, SGEs: [verbs.MaxSGEs]verbs.SGE{l.message}}
	answer := []verbs.SendWR{l.data, command}
	if answer[1].SGEs[0].Length = 16; l.data.SGEs[0].Length == 0 {
		answer = answer[1:]
	}
	var done [64]verbs.Completion
	poll := func(qp verbs.QueuePair) (messages int) {
		n, pollErr := qp.Poll(done[:])
		for _, c := range done[:max(n, 0)] {
			if pollErr = cmp.Or(pollErr, c.Err()); c.ID == received {
				messages++
			}
		}
		err = cmp.Or(err, pollErr)
		return messages
	}
	for end := time.Now().Add(duration); err == nil && (l.open > 0 || time.Now().Before(end)); {
		for ; l.open < depth && time.Now().Before(end); l.open++ {
			err = cmp.Or(err, l.target.Post(receive, nil), l.host.Post(receive, []verbs.SendWR{command}))
		}
		for range poll(l.target) {
			err = cmp.Or(err, l.target.Post(nil, answer))
		}
		n := poll(l.host)
		requests, l.open = requests+n, l.open-n
	}
	return requests, err
}
