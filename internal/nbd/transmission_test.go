package nbd

import (
	"bytes"
	"errors"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"
)

func failAt(bad uint64, message string) func(uint64) error {
	return func(offset uint64) error {
		if offset == bad {
			return errors.New(message)
		}
		return nil
	}
}

func TestRefusedRequestsLeaveTheConnectionUsable(t *testing.T) {
	const size, cmdFlagFUA = 1 << 20, 1
	block := make([]byte, testBlock)
	for name, test := range map[string]struct {
		writable bool
		request  []byte
		want     errno
	}{
		"read-only write":  {false, writeCommand(0, make([]byte, size)), errPerm},
		"read-only zeroes": {false, command(cmdWriteZeroes, 0, 0, testBlock), errPerm},
		"read-only trim":   {false, command(cmdTrim, 0, 0, testBlock), errPerm},
		"read-only flush":  {false, command(cmdFlush, 0, 0, 0), 0},
		"empty read":       {false, command(cmdRead, 0, 0, 0), errInvalid},
		"read past end":    {false, command(cmdRead, 0, size-1, 2), errInvalid},
		"offset overflows": {false, command(cmdRead, 0, 1<<64-1, 2), errInvalid},
		"no context":       {false, command(cmdBlockStatus, 0, 0, 1), errInvalid},
		"unknown command":  {false, command(99, 0, 0, 1), errInvalid},
		"unknown flag":     {false, command(cmdRead, cmdFlagFUA, 0, 1), errInvalid},
		"empty write":      {true, writeCommand(0, nil), errInvalid},
		"unaligned offset": {true, writeCommand(512, block), errInvalid},
		"unaligned length": {true, writeCommand(0, block[:512]), errInvalid},
		"unaligned zeroes": {true, command(cmdWriteZeroes, 0, 0, 512), errInvalid},
		"write past end":   {true, writeCommand(size, block), errNoSpace},
		"zeroes past end":  {true, command(cmdWriteZeroes, 0, size, testBlock), errNoSpace},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMemory(t, size, 8)
			e := m.export("a")
			if test.writable {
				e = m.writableExport("a")
			}
			l := servePipes(t, &Server{Exports: []Export{e}})
			for _, c := range []*client{l.dial(t).openSimple(), l.dial(t).openStructured()} {
				if r := c.do(test.request); r.code != test.want {
					t.Errorf("got %d %q, want %d", r.code, r.payload, test.want)
				}
				if r := c.do(command(cmdRead, 0, 7, 1)); r.code != 0 || r.cookie != 7 {
					t.Errorf("the next read got %+v", r)
				}
			}
			if !bytes.Equal(m.contents(), noise()[:size]) {
				t.Error("the data has changed")
			}
		})
	}
}

func TestRequestSizeLimit(t *testing.T) {
	e := newMemory(t, 4096, 8).writableExport("a")
	e.Size = 1 << 40
	l := servePipes(t, &Server{Exports: []Export{e}})
	c := l.dial(t).openStructured()
	if r := c.do(command(cmdRead, 0, 0, MaxRequest+1)); r.code != errInvalid {
		t.Errorf("a long read got %d %q", r.code, r.payload)
	}
	c.send(command(cmdWrite, 0, 0, MaxRequest+testBlock))
	c.wantClosed()
}

func TestBadMagicClosesTheConnection(t *testing.T) {
	c := twoExports(t).dial(t).greet().agree(goOption("a"))
	c.send(make([]byte, requestSize))
	c.wantClosed()
}

func TestChunksOfAReadRunInParallelAndTheLastSentIsDone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, proceed := newMemory(t, 2*ChunkSize, 8), make(chan error)
		m.onRead = func(offset uint64) error {
			if offset == 3 {
				return <-proceed
			}
			return nil
		}
		c := servePipes(t, &Server{Exports: []Export{m.export("a")}}).dial(t).openStructured()
		c.send(command(cmdRead, 0, 3, ChunkSize+5), command(cmdDisc, 0, 0, 0))
		tail := c.reply()
		close(proceed)
		head := c.reply()
		if tail.done || !head.done || be.Uint64(tail.payload) != 3+ChunkSize {
			t.Errorf("the first chunk is at %d and done=%v, the second done=%v", be.Uint64(tail.payload), tail.done, head.done)
		}
		if !bytes.Equal(slices.Concat(head.payload[8:], tail.payload[8:]), m.data[3:][:ChunkSize+5]) {
			t.Error("the data differs")
		}
		c.wantClosed()
	})
}

func TestDeviceErrors(t *testing.T) {
	m := newMemory(t, 3*ChunkSize, 8)
	m.onRead = failAt(ChunkSize, "bad sector\x00 "+strings.Repeat("€", 1000))
	m.onWrite = failAt(ChunkSize, "no path")
	l := servePipes(t, &Server{Exports: []Export{m.writableExport("a")}})

	c := l.dial(t).openStructured()
	r := c.do(command(cmdRead, 0, 0, 3*ChunkSize))
	if r.code != errIO || !bytes.HasPrefix(r.payload, []byte("bad sector €")) || len(r.payload) > maxErrorMessage || !utf8.Valid(r.payload) {
		t.Errorf("a read got %d %q", r.code, r.payload)
	}
	if r := c.do(writeCommand(0, noise()[:3*ChunkSize])); r.code != errIO || string(r.payload) != "no path" {
		t.Errorf("a write got %d %q", r.code, r.payload)
	}
	if r := c.do(command(cmdFlush, 0, 0, 0)); r.code != 0 {
		t.Errorf("a flush got %+v", r)
	}

	if r := l.dial(t).openSimple().do(command(cmdRead, 0, ChunkSize, 2*ChunkSize)); r.code != errIO {
		t.Errorf("a simple read got %+v", r)
	}
}

// slowToClose leaves time for a reply that must not be sent.
type slowToClose struct{ net.Conn }

func (c slowToClose) Close() error {
	time.Sleep(time.Millisecond)
	return c.Conn.Close()
}

func TestSimpleReadThatFailsHalfwaySendsNothingMore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMemory(t, 2*ChunkSize, 8)
		m.onRead = failAt(ChunkSize, "bad sector")
		ours, theirs := net.Pipe()
		servePipes(t, &Server{Exports: []Export{m.export("a")}}).accepted <- slowToClose{theirs}
		c := (&client{ours, t}).openSimple()
		c.do(command(cmdRead, 0, 0, 2*ChunkSize))
		c.send(command(cmdFlush, 0, 0, 0)) // its reply waits for the sender
		synctest.Wait()
		if !bytes.Equal(c.receive(ChunkSize), m.data[:ChunkSize]) {
			t.Error("the data differs")
		}
		c.wantClosed()
		time.Sleep(time.Second) // until every call of Close has returned
	})
}

func TestSimpleReadsShareOneBuffer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const long, short = 2*ChunkSize + 1, 100
		m := newMemory(t, long, 1)
		c := servePipes(t, &Server{Exports: []Export{m.export("a")}}).dial(t).openSimple()
		c.do(command(cmdRead, 0, 0, long))
		c.send(command(cmdRead, 0, 1, short), command(cmdRead, 0, 1, short))
		synctest.Wait()
		if !bytes.Equal(c.receive(long), m.data) {
			t.Fatal("the long read's data differs")
		}
		for range 2 {
			if r := c.reply(); r.code != 0 || !bytes.Equal(c.receive(short), m.data[1:][:short]) {
				t.Fatalf("a short read got %+v, or its data differs", r)
			}
		}
	})
}

func TestBlockStatus(t *testing.T) {
	const huge = 1<<32 - 1
	m := newMemory(t, 1<<20, 8)
	e := m.export("a")
	e.Size = 1 << 40
	e.Bitmaps = map[string]Bitmap{
		"pieces":   ranges{{10, 20}, {20, 30}, {1 << 33, 1 << 39}},
		"stripes":  bitmapFunc(func(offset, _ uint64) (uint64, bool) { return 1, offset%2 == 1 }),
		"overlong": bitmapFunc(func(uint64, uint64) (uint64, bool) { return 1 << 40, true }),
		"empty":    bitmapFunc(func(uint64, uint64) (uint64, bool) { return 0, true }),
	}
	l := servePipes(t, &Server{Exports: []Export{e}})
	for _, test := range []struct {
		bitmap  string
		request []byte
		want    []uint32
	}{
		{"pieces", command(cmdBlockStatus, 0, 5, 100), []uint32{5, 0, 20, 1, 75, 0}},
		{"pieces", command(cmdBlockStatus, cmdFlagReqOne, 10, 100), []uint32{20, 1}},
		{"pieces", command(cmdBlockStatus, 0, 1<<34, huge), []uint32{huge, 1}},
		{"overlong", command(cmdBlockStatus, 0, 0, 7), []uint32{7, 1}},
		{"stripes", command(cmdBlockStatus, 0, 0, huge), slices.Repeat([]uint32{1, 0, 1, 1}, maxRuns/2)},
	} {
		r := l.dial(t).openStructured(contextBitmap + test.bitmap).do(test.request)
		var got []uint32
		for field := range slices.Chunk(r.payload[4:], 4) {
			got = append(got, be.Uint32(field))
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: got %d fields, from %v", test.bitmap, len(got), got[:min(len(got), 8)])
		}
	}
	if r := l.dial(t).openStructured(contextBitmap + "empty").do(command(cmdBlockStatus, 0, 0, 1)); r.code != errIO {
		t.Errorf("an empty extent got %+v", r)
	}

	c := l.dial(t).openStructured(contextAllocation, contextBitmap+"pieces")
	c.send(command(cmdBlockStatus, 0, 0, 100))
	if a, b := c.reply(), c.reply(); a.done || !b.done || be.Uint32(a.payload) != 0 || be.Uint32(b.payload) != 1 {
		t.Errorf("two contexts got %+v and %+v", a, b)
	}
}
