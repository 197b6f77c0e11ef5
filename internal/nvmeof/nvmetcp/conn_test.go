package nvmetcp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

const patience = time.Minute

var testQueue = nvme.QueueSpec{ID: 1, Size: 32, CapsuleBytes: 8192}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func pattern(seed uint32, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte(le.AppendUint32(make([]byte, 28), seed))).Read(b)
	return b
}

// command reads or writes the pattern with the given seed.
func command(id uint16, opcode uint8, seed uint32, transfer nvme.Transfer, parts ...[]byte) *nvme.Command {
	cmd := &nvme.Command{Transfer: transfer, ToTarget: opcode == nvmespec.IOWrite}
	entry := (*nvmespec.SQE)(&cmd.Entry)
	entry.Reset(opcode, 1)
	entry.SetID(id)
	entry.SetDword(10, seed)
	for _, p := range parts {
		cmd.Pieces = append(cmd.Pieces, nvme.Piece{Data: p})
		cmd.Length += len(p)
	}
	return cmd
}

// patterns is a target that serves reads with, and checks writes against, a pattern.
func patterns(c *faketarget.Call) bool {
	want, status := pattern(c.Entry.Dword(10), len(c.Data)), nvmespec.StatusOK
	if c.Entry.Opcode() == nvmespec.IOWrite && !bytes.Equal(c.Data, want) {
		status = nvmespec.StatusWriteFault
	}
	c.Data = want
	c.Respond(nvmespec.NewCQE(c.Entry.ID(), status, 0))
	return true
}

// worker drives a queue as the host does: it sleeps whenever Arm lets it.
type worker struct {
	nvme.Conn
	t      *testing.T
	poller *poller.Poller
}

func drive(t *testing.T, c nvme.Conn) *worker {
	w := &worker{c, t, must(poller.New())}
	if err := c.Attach(w.poller); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		c.Detach()
		_ = c.Close()
		_ = w.poller.Close()
	})
	return w
}

func connect(t *testing.T, framing faketarget.Framing, options Options, hook func(*faketarget.Call) bool) (*worker, *faketarget.Listener) {
	server := faketarget.Serve(t, faketarget.New("nqn.test"), framing)
	server.Intercept(hook)
	l := server.Listen()
	return drive(t, must(New(l.Host, l.Number, options).Dial(t.Context(), testQueue))), l
}

// wait returns after count completions, or an error.
func (w *worker) wait(count int) (all []nvme.Completion, err error) {
	w.t.Helper()
	w.Flush()
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		var done [3]nvme.Completion
		n, err := w.Poll(done[:])
		if all = append(all, done[:n]...); err != nil || len(all) >= count {
			return all, err
		}
		if w.Arm() {
			w.poller.Wait(time.Until(deadline))
		}
	}
	w.t.Fatalf("slept with %d of %d completions", len(all), count)
	return nil, nil
}

// scattered cuts data into pieces that each have a guard byte after them.
func scattered(rng *rand.Rand, data []byte, longest int) (parts [][]byte) {
	for len(data) > 0 {
		n := 1 + rng.IntN(min(len(data), longest))
		parts, data = append(parts, append(slices.Clone(data[:n]), 0xee)[:n]), data[n:]
	}
	return parts
}

func TestDataArrivesWholeInEveryFraming(t *testing.T) {
	framings := []faketarget.Framing{
		{},
		{NoResponse: true, C2HBytes: 1000, MaxH2CData: 4096},
		{Alignment: 128, R2TBytes: 10000, MaxH2CData: 4100, C2HBytes: 4096},
		{Alignment: 20, NoResponse: true},
	}
	for i := range 4 * len(framings) {
		framing, options := framings[i/4], Options{HeaderDigest: i&1 != 0, DataDigest: i&2 != 0}
		t.Run(fmt.Sprint(framing, options), func(t *testing.T) {
			w, _ := connect(t, framing, options, patterns)
			// A small socket cuts PDUs at odd places.
			_ = unix.SetsockoptInt(w.Conn.(*conn).fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 70000)
			rng := rand.New(rand.NewPCG(uint64(i), 0))
			for range 2 {
				checkBatch(w, rng, options.DataDigest)
			}
		})
	}
}

func checkBatch(w *worker, rng *rand.Rand, copyAll bool) {
	w.t.Helper()
	commands := make([]*nvme.Command, testQueue.Size-1)
	for id := range commands {
		seed, length := rng.Uint32(), []int{0, 1, 512, 4096, 8192, 8193, 50000, copyBytes}[rng.IntN(8)]
		opcode, data, transfer := uint8(nvmespec.IORead), make([]byte, length), nvme.Direct
		if rng.IntN(2) == 0 {
			opcode, data = nvmespec.IOWrite, pattern(seed, length)
		}
		if copyAll || rng.IntN(2) == 0 {
			transfer = nvme.Copy
		}
		// The shortest pieces are too many for one system call.
		commands[id] = command(uint16(id), opcode, seed, transfer, scattered(rng, data, []int{60, 4096, copyBytes}[rng.IntN(3)])...)
		w.Submit(commands[id])
	}
	done, err := w.wait(len(commands))
	if err != nil {
		w.t.Fatal(err)
	}
	for _, c := range done {
		cqe := nvmespec.CQE(c.Entry)
		cmd := commands[cqe.ID()]
		commands[cqe.ID()] = nil
		var got []byte
		for _, p := range cmd.Pieces {
			if got = append(got, p.Data...); p.Data[:len(p.Data)+1][len(p.Data)] != 0xee {
				w.t.Fatalf("command %d wrote past a piece", cqe.ID())
			}
		}
		if c.Err != nil || cqe.Status() != 0 || !bytes.Equal(got, pattern((*nvmespec.SQE)(&cmd.Entry).Dword(10), cmd.Length)) {
			w.t.Fatalf("command %d of %d bytes has wrong data (%v, %v)", cqe.ID(), cmd.Length, c.Err, cqe.Status())
		}
	}
}

func TestMisbehavingTargetCostsTheConnection(t *testing.T) {
	type call = *faketarget.Call
	const length, read, write = 16384, nvmespec.IORead, nvmespec.IOWrite
	ok := func(c call, id uint16) []byte { return c.ResponsePDU(nvmespec.NewCQE(id, 0, 0)) }
	data := func(c call, flags uint8, offset, n int) []byte { return c.DataPDU(flags, offset, make([]byte, n)) }
	flip := func(pdu []byte, at int) []byte {
		pdu[(at+len(pdu))%len(pdu)] ^= 0x10
		return pdu
	}
	for name, tc := range map[string]struct {
		digests   bool
		answer    func(call) []byte
		completes int
		want      string
	}{
		"unknown ID":     {answer: func(c call) []byte { return ok(c, 6) }, want: "not open"},
		"huge ID":        {answer: func(c call) []byte { return ok(c, 0xffff) }, want: "not open"},
		"no data":        {answer: func(c call) []byte { return ok(c, 5) }, want: "after 0 of its 16384"},
		"short data":     {answer: func(c call) []byte { return data(c, flagLast|flagSuccess, 0, 512) }, want: "after 512 of"},
		"too much data":  {answer: func(c call) []byte { return data(c, 0, 0, length+1) }, want: "16385 bytes"},
		"empty data":     {answer: func(c call) []byte { return data(c, 0, 0, 0) }, want: "0 bytes"},
		"a gap":          {answer: func(c call) []byte { return data(c, 0, 512, 512) }, want: "at byte 512"},
		"data twice":     {answer: func(c call) []byte { return bytes.Repeat(data(c, 0, 0, length/2), 2) }, want: "has moved 8192"},
		"early success":  {answer: func(c call) []byte { return data(c, flagSuccess, 0, length) }, want: "before its last"},
		"R2T for a read": {answer: func(c call) []byte { return c.R2TPDU(0, length) }, want: "wrong way"},
		"wrong total":    {answer: func(c call) []byte { return flip(data(c, 0, 0, length), 7) }, want: "bytes of data"},
		"long response":  {answer: func(c call) []byte { return flip(ok(c, 5), 5) }, want: "has 4120 bytes"},
		"long header":    {answer: func(c call) []byte { return flip(ok(c, 5), 2) }, want: "header of 8"},
		"unknown type":   {answer: func(c call) []byte { return flip(ok(c, 5), 0) }, want: "type 21"},
		"termination":    {answer: func(call) []byte { return (&[24]byte{0: 3, 2: 24, 4: 24, 8: 2})[:] }, want: "out of sequence"},
		"header digest":  {digests: true, answer: func(c call) []byte { return flip(ok(c, 5), 9) }, want: "header digest"},
		"data digest":    {digests: true, answer: func(c call) []byte { return flip(data(c, flagLast|flagSuccess, 0, length), -9) }, want: "data digest"},
		"repeated ID": {answer: func(c call) []byte {
			return slices.Concat(data(c, flagLast, 0, length), ok(c, 5), ok(c, 5))
		}, completes: 1, want: "not open"},
	} {
		t.Run(name, func(t *testing.T) {
			w, _ := connect(t, faketarget.Framing{}, Options{HeaderDigest: tc.digests, DataDigest: tc.digests}, func(c call) bool {
				c.Send(tc.answer(c))
				return true
			})
			buffer := bytes.Repeat([]byte{0xee}, 2*length)
			w.Submit(command(5, read, 0, nvme.Direct, buffer[:length]))
			done, err := w.wait(2)
			if len(done) != tc.completes || err == nil || !strings.Contains(err.Error(), tc.want) {
				t.Errorf("%d completions and %v, want %d and %q", len(done), err, tc.completes, tc.want)
			}
			if bytes.Count(buffer[length:], []byte{0xee}) != length {
				t.Error("memory behind the request changed")
			}
		})
	}

	r2t := func(offset, n uint32) []byte { return pdu(pduR2T, 0, 5, offset, n, nil) }
	for name, tc := range map[string]struct {
		answer []byte
		want   string
	}{
		"write succeeds unsent": {response(5), "after 0 of"},
		"R2T for too much":      {r2t(0, length+1), "16385 bytes"},
		"R2T that wraps":        {r2t(0xffffffff, 2), "at byte 4294967295"},
		"two R2Ts":              {append(r2t(0, 512), r2t(512, 512)...), "before it has all"},
		"success before data":   {append(r2t(0, length), response(5)...), "before it has all"},
		"data for a write":      {pdu(pduC2HData, 0, 5, 0, 4, []byte("evil")), "wrong way"},
	} {
		t.Run(name, func(t *testing.T) {
			c, peer := pair(t, terms{})
			c.Submit(command(5, write, 0, nvme.Direct, make([]byte, length)))
			must(peer.Write(tc.answer))
			if done, err := drive(t, c).wait(1); len(done) != 0 || err == nil || !strings.Contains(err.Error(), tc.want) {
				t.Errorf("%d completions and %v, want none and %q", len(done), err, tc.want)
			}
		})
	}
}

func TestVanishedMemoryFailsOnlyItsCommand(t *testing.T) {
	const size = 64 << 10
	fd := must(unix.MemfdCreate("guest", 0))
	defer unix.Close(fd)
	// The file ends with a page, whatever size that has.
	if err := unix.Ftruncate(fd, size); err != nil {
		t.Fatal(err)
	}
	mapping := must(unix.Mmap(fd, 0, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	defer unix.Munmap(mapping) //nolint:errcheck // test teardown
	halfGone := mapping[size/2:][:size]

	w, _ := connect(t, faketarget.Framing{}, Options{}, patterns)
	for _, opcode := range []uint8{nvmespec.IORead, nvmespec.IOWrite} {
		for _, transfer := range []nvme.Transfer{nvme.Direct, nvme.Copy} {
			for _, data := range [][]byte{halfGone, halfGone[size/2-100 : size/2+1]} {
				w.Submit(command(1, opcode, 0, transfer, data))
				if done, err := w.wait(1); err != nil || !errors.Is(done[0].Err, guestmem.ErrFault) {
					t.Fatalf("opcode %d, transfer %d: %v, %v", opcode, transfer, done, err)
				}
			}
		}
	}
	checkBatch(w, rand.New(rand.NewPCG(1, 1)), false)
}

func TestDigestCoversWhatIsSent(t *testing.T) {
	w, _ := connect(t, faketarget.Framing{}, Options{DataDigest: true}, patterns)
	data := pattern(7, 65536)
	w.Submit(command(0, nvmespec.IOWrite, 7, nvme.Copy, data))
	clear(data) // as a guest may, at any time
	if done, err := w.wait(1); err != nil || (*nvmespec.CQE)(&done[0].Entry).Status() != 0 {
		t.Fatal(done, err)
	}
}

func TestIdleQueueNoticesItsEnd(t *testing.T) {
	w, l := connect(t, faketarget.Framing{}, Options{}, patterns)
	l.Cut()
	if _, err := w.wait(1); !errors.Is(err, unix.ECONNRESET) {
		t.Fatal(err)
	}
}

func TestEndBehindDataIsNotSleptThrough(t *testing.T) {
	c, peer := pair(t, terms{})
	w := drive(t, c)
	w.Submit(command(1, nvmespec.IOFlush, 0, nvme.NoData))
	w.Submit(command(2, nvmespec.IOFlush, 0, nvme.NoData))
	must(peer.Write(response(1)))
	_ = unix.Shutdown(int(peer.Fd()), unix.SHUT_WR)
	w.poller.Wait(patience) // takes the only edge
	if done, err := w.wait(2); len(done) != 1 || !errors.Is(err, errHungUp) {
		t.Fatal(done, err)
	}
}

func TestCloseDiscardsUnsentData(t *testing.T) {
	accepted := make(chan net.Conn, 1)
	dialer := listen(t, Options{}, func(c net.Conn) {
		must(c.Write(initialResponse(func([]byte) {})))
		accepted <- c
	})
	c := must(dialer.Dial(t.Context(), nvme.QueueSpec{ID: 1, Size: 32, CapsuleBytes: directBytes}))
	for id := range uint16(31) {
		c.Submit(command(id, nvmespec.IOWrite, 0, nvme.Direct, make([]byte, directBytes)))
	}
	c.Flush()
	const unsentBytes = 0x894b // SIOCOUTQNSD
	if must(unix.IoctlGetInt(c.(*conn).fd, unsentBytes)) == 0 {
		t.Fatal("nothing waits in the socket")
	}
	if err := c.Close(); err != nil {
		t.Fatal(err)
	}
	if n, err := io.Copy(io.Discard, <-accepted); !errors.Is(err, unix.ECONNRESET) {
		t.Fatalf("the target read %d bytes and then %v, want a reset", n, err)
	}
}

func TestResolveNamesTheReasonForCopies(t *testing.T) {
	for _, tc := range []struct {
		options  Options
		digest   int
		bytes    int
		toTarget bool
		want     nvme.CopyReason
	}{
		{bytes: 4096, toTarget: true, want: nvme.NoCopy},
		{bytes: smallRead, want: nvme.CopyCheaper},
		{bytes: smallRead + 2, want: nvme.NoCopy},
		{options: Options{AvoidCopies: true}, bytes: 4096, want: nvme.NoCopy},
		{options: Options{CopyAlways: true}, bytes: 1 << 20, want: nvme.CopyPolicy},
		{options: Options{AvoidCopies: true}, digest: 4, bytes: 1 << 20, want: nvme.CopyDigest},
	} {
		c := &conn{options: tc.options, terms: terms{dataDigest: tc.digest}}
		half := block.Segment{Data: make([]byte, tc.bytes/2)}
		pieces, ok := c.Resolve(nil, []block.Segment{half, half}, tc.toTarget)
		if !ok || len(pieces) != 2 || pieces[0].Copy != tc.want || pieces[1].Copy != tc.want {
			t.Errorf("%+v: got %v", tc, pieces[0].Copy)
		}
	}
}

// pair returns a queue whose target is the caller.
func pair(t testing.TB, agreed terms) (*conn, *os.File) {
	fds := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	agreed.alignment, agreed.maxData = 4, 4096
	c, peer := must(newConn(fds[0], agreed, testQueue, Options{})), os.NewFile(uintptr(fds[1]), "target")
	t.Cleanup(func() {
		_ = c.Close()
		_ = peer.Close()
	})
	return c, peer
}

func pdu(kind, flags uint8, id uint16, offset, length uint32, data []byte) []byte {
	h := []byte{kind, flags, 24, byte(24 * min(len(data), 1))}
	h = le.AppendUint32(le.AppendUint32(h, uint32(24+len(data))), uint32(id))
	return append(le.AppendUint64(le.AppendUint32(h, offset), uint64(length)), data...)
}

func response(id uint16) []byte {
	return le.AppendUint32(pdu(pduResponse, 0, 0, 0, 0, nil)[:20], uint32(id))
}
