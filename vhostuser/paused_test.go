package vhostuser

import (
	"errors"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

func TestAMigrationIsWarnedOfWhileTheVMMayHaveReconnectedPaused(t *testing.T) {
	for name, c := range map[string]struct {
		then     func(*frontend.VM)
		warnings int
	}{
		"no sign of life": {func(*frontend.VM) {}, 1},
		"a request":       {func(vm *frontend.VM) { post(t, vm, 1, read, 0) }, 0},
		"a stop":          {func(vm *frontend.VM) { must(t, errors.Join(vm.Stop(), vm.Start())) }, 0},
	} {
		b := serve(t, Options{})
		vm := b.dial(frontend.Options{Queues: 2})
		if must(t, errors.Join(vm.StartLogging(), vm.StopLogging())); b.logged(warnMaybePaused) != 0 {
			t.Error("a VM that never reconnected is warned")
		}
		b = b.successor(nil)
		waiting := post(t, vm, 0, read, 0)
		must(t, errors.Join(vm.Reconnect(), vm.Queue(0).Await(waiting)))
		c.then(vm)
		if must(t, vm.StartLogging()); b.logged(warnMaybePaused) != c.warnings {
			t.Errorf("%s: %v", name, b.logs.All())
		}
	}
}
