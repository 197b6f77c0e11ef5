package nbd

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
)

const testBlock = 4096

var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// memory is a read-only Device that fails the test if the server breaks its contract.
type memory struct {
	t       testing.TB
	lent    chan struct{}
	holes   Bitmap                    // dirty means hole
	onRead  func(offset uint64) error // called with the buffer taken
	onWrite func(offset uint64) error

	mu      sync.Mutex
	data    []byte
	flushes int
}

func newMemory(t testing.TB, size, buffers int) *memory {
	m := &memory{t: t, data: bytes.Clone(noise()[:size]), lent: make(chan struct{}, buffers), holes: ranges{}}
	t.Cleanup(func() {
		if n := len(m.lent); n > 0 {
			t.Errorf("%d buffers were never released", n)
		}
	})
	return m
}

func (m *memory) inRange(offset, length, limit, alignment uint64) bool {
	size := uint64(len(m.data))
	if length == 0 || length > min(limit, size) || offset > size-length || (offset|length)%alignment != 0 {
		m.t.Errorf("the device was asked for %d bytes at %d", length, offset)
		return false
	}
	return true
}

func (m *memory) Read(ctx context.Context, offset uint64, length int) ([]byte, func(), error) {
	if !m.inRange(offset, uint64(length), ChunkSize, 1) {
		return nil, nil, io.EOF
	}
	select {
	case m.lent <- struct{}{}:
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	}
	if m.onRead != nil {
		if err := m.onRead(offset); err != nil {
			<-m.lent
			return nil, nil, err
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	data, released := bytes.Clone(m.data[offset:][:length]), false
	return data, func() {
		if released {
			m.t.Error("a buffer was released twice")
			return
		}
		released = true
		clear(data) // shows a use after release
		<-m.lent
	}, nil
}

func (m *memory) Allocation(offset, length uint64) (uint64, bool, error) {
	m.inRange(offset, length, length, 1)
	run, hole := m.holes.Run(offset, length)
	return run, hole, nil
}

func (m *memory) contents() []byte {
	m.mu.Lock()
	defer m.mu.Unlock()
	return bytes.Clone(m.data)
}

func (m *memory) export(name string) Export {
	return Export{Name: name, Size: uint64(len(m.data)), BlockSize: testBlock, Device: m}
}

func (m *memory) writableExport(name string) Export {
	e := m.export(name)
	e.Device = writable{m}
	return e
}

type writable struct{ *memory }

func (w writable) Write(_ context.Context, offset uint64, data []byte) error {
	if !w.inRange(offset, uint64(len(data)), ChunkSize, testBlock) {
		return io.EOF
	}
	if w.onWrite != nil {
		if err := w.onWrite(offset); err != nil {
			return err
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	copy(w.data[offset:], data)
	return nil
}

func (w writable) WriteZeroes(_ context.Context, offset, length uint64) error {
	if !w.inRange(offset, length, length, testBlock) {
		return io.EOF
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	clear(w.data[offset:][:length])
	return nil
}

func (w writable) Flush(context.Context) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.flushes++
	return nil
}

// ranges is a Bitmap of the dirty ranges, in order.
type ranges []struct{ from, to uint64 }

func (rs ranges) Run(offset, length uint64) (uint64, bool) {
	for _, r := range rs {
		if offset < r.from {
			return min(length, r.from-offset), false
		} else if offset < r.to {
			return min(length, r.to-offset), true
		}
	}
	return length, false
}

type bitmapFunc func(offset, length uint64) (uint64, bool)

func (f bitmapFunc) Run(offset, length uint64) (uint64, bool) { return f(offset, length) }

// serve runs s until stop is called or the test ends.
func serve(t testing.TB, s *Server, l net.Listener) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- s.Serve(ctx, l) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Errorf("Serve: %v", err)
		}
	})
	t.Cleanup(stop)
	return stop
}

// pipeListener has no kernel buffers, and works under synctest.
type pipeListener struct {
	net.Listener
	accepted chan net.Conn
	closed   chan struct{}
	once     sync.Once
	stop     func()
}

func servePipes(t testing.TB, s *Server) *pipeListener {
	l := &pipeListener{accepted: make(chan net.Conn), closed: make(chan struct{})}
	l.stop = serve(t, s, l)
	return l
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case c := <-l.accepted:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *pipeListener) dial(t testing.TB) *client {
	ours, theirs := net.Pipe()
	l.accepted <- theirs
	return &client{ours, t}
}
