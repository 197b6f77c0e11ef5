package bench

import (
	"errors"
	"runtime"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/backendtest"
)

func TestBurstsFillEveryQueueAndReportFailures(t *testing.T) {
	const good = 2 * 3 * 40
	seen := 0
	backend := backendtest.Serve(t, func([]byte, *block.Request) error {
		if seen++; seen > good {
			return errors.New("injected")
		}
		return nil
	})
	b, err := NewBurst(t.Context(), options(func(o *Options) { o.Queues, o.Depth = 3, 40 }), backend.Socket)
	if err != nil {
		t.Fatal(err)
	}
	yield := func() error { runtime.Gosched(); return nil }
	for range good / b.Requests() {
		if elapsed, err := b.Run(yield); err != nil || elapsed <= 0 {
			t.Fatalf("a burst took %v: %v", elapsed, err)
		}
	}
	if _, err := b.Run(yield); err == nil || !strings.Contains(err.Error(), "120 requests failed") {
		t.Errorf("a burst of failures gave %v", err)
	}
	if err := b.Close(); err != nil {
		t.Error(err)
	}
	if backend.Stop(); seen != good+120 {
		t.Errorf("the backend saw %d requests", seen)
	}
}
