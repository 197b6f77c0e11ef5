package rdmaclient

import (
	"errors"
	"fmt"
	"math/bits"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// buffer is registered memory of our own.
type buffer struct {
	verbs.Region
	mem []byte
}

func newBuffer(dev verbs.Device, size int, access verbs.Access) (buffer, error) {
	mem, err := ownMemory(size, dev.Info().NUMANode)
	if err != nil {
		return buffer{}, err
	}
	region, err := dev.Register(mem, access)
	if err != nil {
		_ = unix.Munmap(mem)
		return buffer{}, err
	}
	return buffer{region, mem}, nil
}

// sge names mem, which lies in the buffer.
func (b *buffer) sge(mem []byte) verbs.SGE {
	return verbs.SGE{Addr: verbs.Address(mem), Length: uint32(len(mem)), Key: b.LocalKey}
}

func (b *buffer) close(dev verbs.Device) error {
	if b.mem == nil {
		return nil
	}
	return errors.Join(dev.Deregister(b.Region), unix.Munmap(b.mem))
}

const (
	poolPage = 4 * units.KiB
	poolRun  = 64 * poolPage // what one word of the bitmap covers
	minPool  = 128 * units.KiB
)

// pool is one registration of bounce buffers. It hands out the lowest free pages, which
// are the likeliest to be in the cache.
type pool struct {
	buffer
	free []uint64 // a bit for each page
}

// newPool makes do with less than size if it must.
func newPool(dev verbs.Device, size int, access verbs.Access) (p pool, err error) {
	for ; ; size = max(size/2/minPool, 1) * minPool {
		if p.buffer, err = newBuffer(dev, size, access); err == nil {
			break
		}
		if size == minPool {
			return p, fmt.Errorf("bounce pool of %s: %w", units.FormatSize(minPool), err)
		}
	}
	for left := size / poolPage; left > 0; left -= 64 {
		p.free = append(p.free, pageMask(min(left, 64)))
	}
	return p, nil
}

func pageMask(pages int) uint64 { return ^uint64(0) >> (64 - pages) }

func pagesFor(bytes int) int { return (bytes + poolPage - 1) / poolPage }

// get returns a buffer of n bytes, or nil if none is free.
func (p *pool) get(n int) []byte {
	pages := pagesFor(n)
	for i, starts := range p.free {
		// Keep the bits that start a run of have pages, doubling have.
		for have := 1; have < pages && starts != 0; {
			step := min(have, pages-have)
			starts &= starts >> step
			have += step
		}
		if starts != 0 {
			first := bits.TrailingZeros64(starts)
			p.free[i] &^= pageMask(pages) << first
			return p.mem[i*poolRun+first*poolPage:][:n]
		}
	}
	return nil
}

func (p *pool) put(buf []byte) {
	page := int(verbs.Address(buf)-verbs.Address(p.mem)) / poolPage
	p.free[page/64] |= pageMask(pagesFor(len(buf))) << (page % 64)
}
