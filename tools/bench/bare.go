package main

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
)

var le = binary.LittleEndian

// bareLoop is a backend that spins on one ring, and does nothing but complete its
// requests. It shows how much the load generator can measure at all. It checks
// nothing, and knows only that generator: one region, and indirect descriptors.
type bareLoop struct {
	memory            []byte
	guest, host       uint64 // the addresses of memory
	desc, avail, used []byte
	size              uint16
	call              int

	stop    atomic.Bool
	running sync.WaitGroup
}

func serveBare(socket string) error {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	if err != nil {
		return err
	}
	poller.Reserve()
	for {
		conn, err := listener.AcceptUnix()
		if err != nil {
			return err
		}
		if err := new(bareLoop).serve(conn); !errors.Is(err, io.EOF) {
			return err
		}
	}
}

func (b *bareLoop) serve(conn *net.UnixConn) error {
	var fds []int
	defer func() {
		b.halt()
		_, _ = conn.Close(), unix.Munmap(b.memory)
		for _, fd := range fds {
			_ = unix.Close(fd)
		}
	}()
	for {
		header, control := make([]byte, 12), make([]byte, unix.CmsgSpace(4))
		_, n, _, _, err := conn.ReadMsgUnix(header, control)
		if err != nil {
			return err
		}
		fd := -1
		if n > 0 {
			fd = int(binary.NativeEndian.Uint32(control[unix.CmsgLen(0):]))
			fds = append(fds, fd)
		}
		payload := make([]byte, le.Uint32(header[8:]))
		if _, err := io.ReadFull(conn, payload); err != nil {
			return err
		}
		reply, err := b.handle(frontend.MessageType(le.Uint32(header)), payload, fd)
		if reply != nil {
			header = frontend.Payload(le.Uint32(header), uint32(frontend.FlagVersion|frontend.FlagReply), uint32(len(reply)))
			_, err = conn.Write(append(header, reply...))
		}
		if err != nil {
			return err
		}
	}
}

func (b *bareLoop) handle(kind frontend.MessageType, p []byte, fd int) (reply []byte, err error) {
	at := func(field int) []byte { return b.memory[le.Uint64(p[field:])-b.host:] }
	switch kind {
	case frontend.GetFeatures:
		reply = frontend.Payload(uint64(frontend.FeatureVersion1 | frontend.FeatureProtocol | frontend.FeatureIndirect | frontend.FeatureEventIdx))
	case frontend.GetProtocolFeatures:
		reply = frontend.Payload(uint64(frontend.ProtocolConfig))
	case frontend.GetConfig:
		le.PutUint64(p[12:], units.GiB/frontend.SectorSize)
		reply = p
	case frontend.SetMemTable:
		b.guest, b.host = le.Uint64(p[8:]), le.Uint64(p[24:])
		b.memory, err = unix.Mmap(fd, int64(le.Uint64(p[32:])), int(le.Uint64(p[16:])), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	case frontend.SetVringNum:
		b.size = uint16(le.Uint32(p[4:]))
	case frontend.SetVringAddr:
		b.desc, b.used, b.avail = at(8), at(16), at(24)
	case frontend.SetVringCall:
		b.call = fd
	case frontend.SetVringKick:
		b.running.Go(b.spin)
	case frontend.GetVringBase:
		b.halt()
		reply = frontend.Payload(uint32(0), word(b.used).Load()>>16)
	default:
	}
	return reply, err
}

func (b *bareLoop) halt() {
	b.stop.Store(true)
	b.running.Wait()
}

func word(b []byte) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&b[0])) }

// spin publishes in batches, so that both sides work at once.
func (b *bareLoop) spin() {
	const batch, yieldEvery, descBytes = 32, 4096, 16
	availHead, usedHead, usedEvent := word(b.avail), word(b.used), word(b.avail[4+2*int(b.size):])
	one := frontend.Payload(uint64(1))
	var next uint16
	for pass := 1; !b.stop.Load(); pass++ {
		if pass%yieldEvery == 0 {
			poller.Yield()
		}
		n := min(uint16(availHead.Load()>>16)-next, batch)
		if n == 0 {
			continue
		}
		for range n {
			i := int(next & (b.size - 1))
			head := le.Uint16(b.avail[4+2*i:])
			table := b.desc[int(head)*descBytes:]
			last := b.memory[le.Uint64(table)-b.guest+uint64(le.Uint32(table[8:]))-descBytes:]
			b.memory[le.Uint64(last)-b.guest] = byte(frontend.StatusOK)
			le.PutUint64(b.used[4+8*i:], uint64(head)|1<<32)
			next++
		}
		if usedHead.Store(uint32(next) << 16); next-uint16(usedEvent.Load())-1 < n {
			_, _ = unix.Write(b.call, one)
		}
	}
}
