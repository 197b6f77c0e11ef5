package rdmaclient

import (
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// verifyInPlace wants a load to succeed on one connection, with bytes that are not copied.
// It returns how many commands the target refused, and the most descriptors that it took.
func verifyInPlace(t *testing.T, target *server) (refused, mostRanges int) {
	t.Helper()
	t.Run("load", func(t *testing.T) { // whose end releases the volume
		host, err := newFixture(t).verify(target, Options{Copy: CopyAvoid, NoListKeys: true}, loadtest.Load{Requests: 300})
		if s := host.Status(); err != nil || s.Reconnects > 0 || s.BytesZeroCopy == 0 {
			t.Errorf("%v; status %+v", err, s)
		}
	})
	target.mu.Lock()
	defer target.mu.Unlock()
	return target.refused, target.mostRanges
}

func TestAnUnknownTargetGetsNoSGLList(t *testing.T) {
	for _, descriptors := range []uint8{0, 16} {
		target := newServer()
		target.subsystem.Personality, target.subsystem.MSDBD = faketarget.Personality{Model: "An array"}, descriptors
		if _, most := verifyInPlace(t, target); most != 1 {
			t.Errorf("with an MSDBD of %d it got %d descriptors", descriptors, most)
		}
	}
}

func TestRefusedSGLListsFailNoRequest(t *testing.T) {
	for _, status := range []nvmespec.Status{nvmespec.StatusSGLType, nvmespec.StatusInvalidField | nvmespec.DoNotRetry} {
		target := newListServer()
		target.listRefusal = status
		const credit = 2 * 15 // of both workers
		if refused, _ := verifyInPlace(t, target); refused == 0 || refused > credit {
			t.Errorf("%d commands got %v", refused, status)
		}
	}
}

func TestDescriptorsAreAlignedWhereTheTargetAsks(t *testing.T) {
	for _, target := range []*server{newServer(), newListServer()} {
		target.subsystem.DwordAligned = true
		if refused, _ := verifyInPlace(t, target); refused > 0 {
			t.Errorf("%s refused %d commands", target.subsystem.Model, refused)
		}
	}
}
