package blockio

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
)

// Buffer is memory for a request. One that is not from a [Pool] is copied on its way to a NIC.
type Buffer block.Segment

// Slice is b[from:to].
func (b Buffer) Slice(from, to int) Buffer {
	return Buffer{Data: b.Data[from:to], Region: b.Region, Offset: b.Offset + uint64(from)}
}

func (b Buffer) request(op block.Op, flags block.Flags, offset uint64) block.Request {
	return block.Request{Op: op, Flags: flags, Offset: offset, Length: uint64(len(b.Data)), Segments: []block.Segment{block.Segment(b)}}
}

// Pool lends buffers of one size, which devices register as they do guest memory.
type Pool struct {
	region *guestmem.Region
	users  []block.MemoryUser
	free   chan Buffer
}

// NewPool returns a pool for the volumes' requests.
func NewPool(count, size int, volumes ...*Volume) (*Pool, error) {
	region, err := newRegion(count * size)
	if err != nil {
		return nil, fmt.Errorf("make the job's buffers: %w", err)
	}
	p := &Pool{region: region, free: make(chan Buffer, count)}
	for _, v := range volumes {
		if user, ok := v.dev.(block.MemoryUser); ok {
			if err := user.AddMemory(region); err != nil {
				p.Close()
				return nil, fmt.Errorf("register the job's buffers: %w", err)
			}
			p.users = append(p.users, user)
		}
	}
	for i := range count {
		p.free <- Buffer{Data: region.Bytes(), Region: region}.Slice(i*size, (i+1)*size)
	}
	return p, nil
}

func newRegion(size int) (*guestmem.Region, error) {
	fd, err := unix.MemfdCreate("vhost-blk-job", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	if err := unix.Fallocate(fd, 0, 0, int64(size)); err != nil {
		return nil, err
	}
	return guestmem.NewRegion(fd, guestmem.Layout{Size: uint64(size)})
}

// Get waits for a free buffer.
func (p *Pool) Get(ctx context.Context) (Buffer, error) {
	select {
	case b := <-p.free:
		return b, nil
	case <-ctx.Done():
		return Buffer{}, context.Cause(ctx)
	}
}

// Put gives back what Get returned.
func (p *Pool) Put(b Buffer) { p.free <- b }

// Close frees the buffers, which nothing may use any more.
func (p *Pool) Close() {
	for _, user := range p.users {
		user.RemoveMemory(p.region)
	}
	_ = p.region.Close()
}
