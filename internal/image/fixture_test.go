package image

import (
	"context"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nbd"
)

const (
	blockSize = 4096
	// diskSize fits no cluster size and no disk geometry.
	diskSize = 4<<20 + 3*blockSize
	// awkward has what qemu-img could take for an option, a protocol, JSON or a URI.
	awkward = "-json:{a},b=c ?%41#\xff"
)

// sparseData has data at both ends.
func sparseData() []byte {
	data, random := make([]byte, diskSize), rand.NewChaCha8([32]byte{})
	_, _ = random.Read(data[:100_000])
	_, _ = random.Read(data[diskSize-5000:])
	return data
}

// memory is a writable nbd.Device.
type memory struct {
	mu              sync.Mutex
	data            []byte
	written, zeroed int
	onRead          func(context.Context) error
}

func (m *memory) Read(ctx context.Context, offset uint64, length int) ([]byte, func(), error) {
	if m.onRead != nil {
		return nil, nil, m.onRead(ctx)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.data[offset:][:length]), func() {}, nil
}

func (m *memory) Allocation(_, length uint64) (uint64, bool, error) { return length, false, nil }
func (m *memory) Flush(context.Context) error                       { return nil }

func (m *memory) Write(_ context.Context, offset uint64, data []byte) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.written += copy(m.data[offset:], data)
	return nil
}

func (m *memory) WriteZeroes(_ context.Context, offset, length uint64) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	clear(m.data[offset:][:length])
	m.zeroed += int(length)
	return nil
}

// serve returns a socket, and a function after which m may be read.
func (m *memory) serve(t *testing.T) (socket string, stop func()) {
	dir, err := os.MkdirTemp("", "nbd") // t.TempDir can be too long for a socket
	must(t, err)
	socket = filepath.Join(dir, awkward)
	l, err := net.Listen("unix", socket)
	must(t, err)
	server := nbd.Server{Exports: []nbd.Export{{Name: "disk", Size: uint64(len(m.data)), BlockSize: blockSize, Device: m}}}
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- server.Serve(ctx, l) }()
	stop = sync.OnceFunc(func() {
		cancel()
		must(t, <-done)
		must(t, os.RemoveAll(dir))
	})
	t.Cleanup(stop)
	return socket, stop
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want one line with %q", err, part)
		}
	}
}

// qemuImg splits its arguments at spaces.
func qemuImg(t *testing.T, args string) {
	t.Helper()
	if out, err := exec.Command("qemu-img", strings.Fields(args)...).CombinedOutput(); err != nil {
		t.Fatalf("qemu-img %s (from qemu-utils): %v\n%s", args, err, out)
	}
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func writeFile(t *testing.T, path string, data []byte) {
	t.Helper()
	must(t, os.WriteFile(path, data, 0o644))
}

func wantFiles(t *testing.T, want ...string) {
	t.Helper()
	if got, _ := filepath.Glob("*"); !slices.Equal(got, want) {
		t.Errorf("the folder has %q, want %q", got, want)
	}
}
