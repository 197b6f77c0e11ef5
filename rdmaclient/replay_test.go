package rdmaclient

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// demoShapes has the reads and writes of the demo's guest. TestRecordTheDemosGuest records it.
const (
	demoShapes = "testdata/demo-guest.txt"
	demoMemory = 256 * mib
)

// requestShape is where a request's data lies, on the disk and in the guest's memory.
type requestShape struct {
	op     block.Op
	offset int
	spans  []span
}

// shapeOf takes pairs of an address and a length.
func shapeOf(op block.Op, offset int, numbers ...int) requestShape {
	s := requestShape{op: op, offset: offset}
	for ; len(numbers) > 0; numbers = numbers[2:] {
		s.spans = append(s.spans, span{numbers[0], numbers[1]})
	}
	return s
}

// String is a line of demoShapes: 0 for a read or 1 for a write, the offset, and shapeOf's
// pairs, all in hexadecimal.
func (s requestShape) String() string {
	line := fmt.Sprintf("%x %x", uint8(s.op), s.offset)
	for _, part := range s.spans {
		line += fmt.Sprintf(" %x %x", part.offset, part.length)
	}
	return line + "\n"
}

func (f *fixture) readShapes(path string) (shapes []requestShape) {
	text, err := os.ReadFile(path)
	f.must(err)
	for line := range strings.Lines(string(text)) {
		var numbers []int
		for word := range strings.FieldsSeq(line) {
			n, err := strconv.ParseInt(word, 16, 64)
			f.must(err)
			numbers = append(numbers, int(n))
		}
		shapes = append(shapes, shapeOf(block.Op(numbers[0]), numbers[1], numbers[2:]...))
	}
	return shapes
}

// replayer makes requests of given shapes, and checks their data.
type replayer struct {
	host   *nvme.Host
	vm     *frontend.VM
	memory frontend.Buffer
	disk   []byte // what it should hold
	random *rand.ChaCha8
}

// replayer has a guest whose memory is all resident, and pinned.
func (f *fixture) replayer(target *server, opts Options, memory int) *replayer {
	f.machine.Accept = target.accept
	r := &replayer{disk: make([]byte, volumeBytes), random: rand.NewChaCha8([32]byte{})}
	r.host = f.start(opts).openHost(f.client.Dialer("192.0.2.1", 4420), nvme.Options{Subsystem: testNQN, Queues: 1})
	r.vm = f.serve(r.host, vhostuser.Options{Workers: 1}, frontend.Options{Memory: frontend.MemoryOptions{Size: uint64(memory + 4*mib)}})
	var err error
	r.memory, err = r.vm.Memory().Alloc(memory, minChunk)
	f.must(err)
	f.must(unix.Madvise(r.memory.Data, unix.MADV_POPULATE_WRITE))
	f.client.sweep()
	f.settle()
	return r
}

func (r *replayer) run(s requestShape) error {
	req := &frontend.Request{Type: frontend.TypeRead, Offset: uint64(s.offset)}
	at := s.offset
	for _, part := range s.spans {
		buf := r.memory.Slice(part.offset, part.length)
		if _, _ = r.random.Read(buf.Data); s.op == block.OpWrite {
			req.Type = frontend.TypeWrite
			at += copy(r.disk[at:], buf.Data)
		}
		req.Buffers = append(req.Buffers, buf)
	}
	if err := r.vm.Queue(0).Do(req); err != nil {
		return err
	}
	at = s.offset
	for _, buf := range req.Buffers {
		if !bytes.HasPrefix(r.disk[at:], buf.Data) {
			return fmt.Errorf("wrong data at %d", at)
		}
		at += len(buf.Data)
	}
	return nil
}

func zeroCopyShare(c nvme.Counters) float64 {
	return 100 * float64(c.BytesZeroCopy) / float64(c.BytesZeroCopy+c.BytesCopied)
}

func TestTheDemosGuestIsZeroCopyOnMLX5(t *testing.T) {
	f, target := onMLX5(t), newServer()
	r := f.replayer(target, Options{}, demoMemory)
	shapes := f.readShapes(demoShapes)
	for _, s := range shapes {
		f.must(r.run(s))
	}
	s := r.host.Status()
	t.Logf("%d requests, %d commands, %d bytes: %.2f%% zero-copy", len(shapes), s.Commands, s.BytesZeroCopy+s.BytesCopied, zeroCopyShare(s.Counters))
	if zeroCopyShare(s.Counters) < 99 || s.BytesZeroCopy < 16*mib || f.nic.Counts().Lists < 50 {
		t.Errorf("counters %+v", s.Counters)
	}

	scattered := requestShape{offset: 32 * mib}
	for i := range 128 << 10 / page {
		scattered.spans = append(scattered.spans, span{demoMemory - (1+i)*(minChunk+page), page})
	}
	for _, scattered.op = range []block.Op{block.OpWrite, block.OpRead} {
		before := target.refuse(0)
		f.must(r.run(scattered))
		if n, copied := target.refuse(0)-before, r.host.Status().BytesCopied-s.BytesCopied; n != 1 || copied > 0 {
			t.Errorf("a scattered %v of 128 KiB took %d commands, and %d bytes were copied", scattered.op, n, copied)
		}
	}
}
