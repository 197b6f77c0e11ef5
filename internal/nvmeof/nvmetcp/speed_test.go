package nvmetcp

import (
	"fmt"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

func TestSteadyPathAllocatesNothing(t *testing.T) {
	c, peer := pair(t, terms{})
	data := make([]byte, 16384)
	commands := []*nvme.Command{
		command(0, nvmespec.IORead, 0, nvme.Direct, data[:4096]),
		command(1, nvmespec.IORead, 0, nvme.Copy, data[:4096]),
		command(2, nvmespec.IOWrite, 0, nvme.Direct, data),
		command(3, nvmespec.IOWrite, 0, nvme.Copy, data[:4096]),
	}
	answers := [][]byte{
		slices.Concat(pdu(pduC2HData, 12, 0, 0, 4096, data[:4096]), pdu(pduC2HData, 12, 1, 0, 4096, data[:4096]), pdu(pduR2T, 0, 2, 0, 16384, nil)),
		slices.Concat(response(2), response(3)),
	}
	done, sink := make([]nvme.Completion, 4), make([]byte, 1<<16)
	if allocs := testing.AllocsPerRun(100, func() {
		for _, cmd := range commands {
			c.Submit(cmd)
		}
		c.Flush()
		for _, answer := range answers {
			must(peer.Write(answer))
			if n, err := c.Poll(done); n != 2 || !c.Arm() {
				t.Fatal(n, err)
			}
		}
		must(peer.Read(sink))
	}); allocs != 0 {
		t.Errorf("%v allocations in a batch", allocs)
	}
}

// BenchmarkRead times the receiving of answers that wait in a loopback socket,
// with and without a copy. It is the ground for smallRead.
func BenchmarkRead(b *testing.B) {
	for _, size := range []int{4 << 10, 16 << 10, 32 << 10, 64 << 10} {
		for _, depth := range []int{1, 8} {
			b.Run(fmt.Sprintf("%dk/depth%d/direct", size>>10, depth), func(b *testing.B) { timeReads(b, size, depth, nvme.Direct) })
			b.Run(fmt.Sprintf("%dk/depth%d/copy", size>>10, depth), func(b *testing.B) { timeReads(b, size, depth, nvme.Copy) })
		}
	}
}

func timeReads(b *testing.B, size, depth int, transfer nvme.Transfer) {
	accepted := make(chan net.Conn, 1)
	c := must(listen(b, Options{}, func(c net.Conn) {
		must(c.Write(initialResponse(func([]byte) {})))
		accepted <- c
	}).Dial(b.Context(), testQueue))
	defer c.Close()
	peer := <-accepted
	_ = unix.SetsockoptInt(c.(*conn).fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 4<<20)

	var commands []*nvme.Command
	var answers []byte
	for id := range uint16(depth) {
		commands = append(commands, command(id, nvmespec.IORead, 0, transfer, make([]byte, size)))
		answers = slices.Concat(answers, pdu(pduC2HData, flagLast, id, 0, uint32(size), make([]byte, size)), response(id))
	}
	done, sink := make([]nvme.Completion, 32), make([]byte, depth*commandBytes)
	var spent time.Duration
	for b.Loop() {
		for _, cmd := range commands {
			c.Submit(cmd)
		}
		c.Flush()
		must(io.ReadFull(peer, sink))
		must(peer.Write(answers))
		start := time.Now()
		for left := depth; left > 0; {
			left -= must(c.Poll(done))
		}
		spent += time.Since(start)
	}
	b.ReportMetric(float64(spent)/float64(b.N*depth), "ns/read")
}
