package vhostuser

import (
	"errors"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

func TestNoRingStartsBehindAVirtualIOMMU(t *testing.T) {
	for name, reveal := range map[string]func(*script){
		"by its features":  func(s *script) { s.features |= featureAccessPlatform },
		"by a translation": func(s *script) { must(t, s.conn.Set(frontend.MessageType(iotlbMessage), make([]byte, 32))) },
	} {
		t.Run(name, func(t *testing.T) {
			b := serve(t, Options{})
			s := newScript(t, b)
			s.play(qemuRealize + "inflight?")
			reveal(s)
			s.play(qemuStart + "post idle " + qemuStop)
			s.features &^= featureAccessPlatform
			s.play(qemuResume + "idle")
			if stats := b.Stats(); stats.State != StateRefused || !strings.Contains(stats.Problem, "virtual IOMMU") {
				t.Errorf("%+v", stats)
			}
			b.wantCalls()
		})
	}
}

func TestRunningRingsDoNotMoveBehindAVirtualIOMMU(t *testing.T) {
	vm := serve(t, Options{}).dial(frontend.Options{})
	if err := vm.Conn().Set(frontend.SetFeatures, frontend.Payload(vm.Features()|featureAccessPlatform)); !errors.Is(err, frontend.ErrRefused) {
		t.Fatal(err)
	}
	must(t, errors.Join(vm.Stop(), vm.Start()))
	roundTrip(t, vm)
}
