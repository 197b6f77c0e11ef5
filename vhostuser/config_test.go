package vhostuser

import (
	"bytes"
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

func (s *script) config(offset, size uint32) []byte {
	return s.get(frontend.GetConfig, frontend.Payload(offset, size, uint32(0), make([]byte, min(size, 512)))).Payload
}

func TestTheConfigurationIsAlsoAtTheOffsetOfVirtioMMIO(t *testing.T) {
	s := newScript(t, serve(t, Options{}))
	want := append(frontend.Payload(uint32(256), uint32(60), uint32(0)), s.config(0, 60)[12:]...)
	if got := s.config(256, 60); !bytes.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAReadBeyondTheConfigurationIsRefusedAloud(t *testing.T) {
	b := serve(t, Options{})
	s := newScript(t, b)
	for i, c := range [][2]uint32{{0, 257}, {255, 2}, {256, 257}, {257, 0}, {math.MaxUint32, 2}} {
		if reply := s.config(c[0], c[1]); len(reply) != 0 || b.logs.FilterMessageSnippet("refused GET_CONFIG").Len() != i+1 {
			t.Errorf("%d bytes at %d: reply %v, log %v", c[1], c[0], reply, b.logs.All())
		}
	}
	s.play("config60?")
}

func TestAGuestThatIsNotToldTheBlockSizeIsGivenTheCure(t *testing.T) {
	const cure = "--logical-block-size 512"
	for _, c := range []struct {
		blockSize uint32
		without   uint64
		warnings  int
	}{{512, frontend.FeatureBlockSize, 0}, {4096, 0, 0}, {4096, frontend.FeatureBlockSize, 1}} {
		d := newFakeDisk(t)
		d.info.BlockSize, d.info.PhysicalBlockSize = c.blockSize, c.blockSize
		b := serveAt(t, socketPath(t), d, Options{})
		vm := b.dial(frontend.Options{Queues: 2, Without: c.without})
		if n := b.logged(cure); n != c.warnings {
			t.Errorf("%+v: %d warnings", c, n)
		}
		if roundTrip(t, vm); c.blockSize == 512 {
			continue
		}
		if err := vm.Queue(0).Await(post(t, vm, 0, read, 1024)); !errors.Is(err, frontend.StatusIOError) {
			t.Fatal(err)
		}
		if cause, _ := b.logs.FilterMessageSnippet("bad request").All()[0].ContextMap()["error"].(string); !strings.Contains(cause, cure) {
			t.Errorf("%+v: the request failed with %q", c, cause)
		}
	}
}
