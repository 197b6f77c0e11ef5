package nbd

import (
	"bytes"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestConnectionLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := servePipes(t, &Server{Exports: []Export{newMemory(t, 4096, 8).export("a")}})
		var last *client
		for range MaxConnections {
			last = l.dial(t).openSimple()
		}
		l.dial(t).wantClosed()
		last.Close()
		synctest.Wait()
		l.dial(t).openSimple()
	})
}

func TestServeRefusesABadBlockSize(t *testing.T) {
	for _, size := range []uint32{0, 520, 128 << 10} {
		e := newMemory(t, 4096, 8).writableExport("a")
		e.BlockSize = size
		if err := (&Server{Exports: []Export{e}}).Serve(t.Context(), &pipeListener{closed: make(chan struct{})}); err == nil {
			t.Errorf("block size %d was accepted", size)
		}
	}
}

func TestServeWaitsForTheDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, proceed := newMemory(t, 4096, 8), make(chan error)
		m.onRead = func(uint64) error { return <-proceed }
		l := servePipes(t, &Server{Exports: []Export{m.export("a")}})
		c := l.dial(t).openStructured()
		c.send(command(cmdRead, 0, 0, 512))
		synctest.Wait()
		var returned atomic.Bool
		go func() { l.stop(); returned.Store(true) }()
		c.wantClosed()
		if synctest.Wait(); returned.Load() {
			t.Error("Serve returned during a read")
		}
		close(proceed)
	})
}

func TestStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stalls atomic.Int32
		m := newMemory(t, 4096, 8)
		l := servePipes(t, &Server{Exports: []Export{m.export("a")}, Stalled: func() { stalls.Add(1) }})
		c := l.dial(t).openStructured()
		c.send(bytes.Repeat(command(cmdRead, 0, 0, 4096), 20))
		for range 5 {
			time.Sleep(StallTimeout - time.Millisecond)
			c.receive(1)
		}
		if n := stalls.Load(); n != 0 {
			t.Fatalf("a slow client stalled %d times", n)
		}
		if n := len(m.lent); n != workersPerConnection {
			t.Errorf("one connection holds %d buffers", n)
		}
		if r := l.dial(t).openStructured().do(command(cmdRead, 0, 0, 512)); r.code != 0 {
			t.Errorf("another client got %+v", r)
		}

		time.Sleep(StallTimeout + stallPollInterval)
		synctest.Wait()
		if stalls.Load() != 1 || len(m.lent) != 0 {
			t.Errorf("got %d stalls and %d lent buffers, want 1 and 0", stalls.Load(), len(m.lent))
		}
		c.wantClosed()
	})
}

// FuzzServer relies on the checks in memory, and on synctest to report a hang.
func FuzzServer(f *testing.F) {
	const size = ChunkSize + 4*testBlock
	requests := bytes.Join([][]byte{
		command(cmdRead, 0, 1, 100),
		command(cmdRead, 0, 0, size),
		command(cmdRead, 0, size-1, 2),
		writeCommand(0, make([]byte, testBlock)),
		writeCommand(1, []byte{1}),
		command(cmdWriteZeroes, cmdFlagNoHole, testBlock, testBlock),
		command(cmdBlockStatus, 0, 0, size),
		command(cmdBlockStatus, cmdFlagReqOne, 7, 9000),
		command(cmdTrim, 0, 0, testBlock),
		command(cmdFlush, 0, 0, 0),
		command(cmdDisc, 0, 0, 0),
	}, nil)
	for _, name := range []string{"r", "w"} {
		f.Add(bytes.Join([][]byte{clientFlags, option(optExportName, []byte(name)), requests}, nil))
		f.Add(bytes.Join([][]byte{
			clientFlags, option(optStructuredReply, nil),
			contextOption(optSetMetaContext, name, contextAllocation, contextBitmap+"x"), goOption(name), requests,
		}, nil))
		f.Add(bytes.Join([][]byte{
			clientFlags, option(optList, nil), option(optStartTLS, nil), option(optInfo, append(counted(name), 0, 1, 0, infoName)),
			contextOption(optListMetaContext, name, "qemu:"), option(optAbort, nil),
		}, nil))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		synctest.Test(t, func(t *testing.T) {
			m := newMemory(t, size, 1)
			m.holes = ranges{{testBlock, 2 * testBlock}}
			readOnly := m.export("r")
			readOnly.Bitmaps = map[string]Bitmap{"x": ranges{{100, 5000}}}
			c := servePipes(t, &Server{Exports: []Export{readOnly, m.writableExport("w")}}).dial(t)
			go func() { _, _ = io.Copy(io.Discard, c) }()
			_, _ = c.Write(input)
			if synctest.Wait(); len(m.lent) > 0 {
				t.Error("the server is idle, but holds a buffer")
			}
		})
	})
}
