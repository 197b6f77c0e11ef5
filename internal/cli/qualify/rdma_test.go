package qualify

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakemlx5"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakeverbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// mlx5Bed is a bed whose volume is reached through a fake ConnectX. That replaces the
// process's RDMA stack, so its tests do not run in parallel.
type mlx5Bed struct {
	*bed
	nic    *fakeverbs.NIC
	target *rdmaTarget
}

func newMLX5Bed(t *testing.T, modes ...rdmaclient.Mode) mlx5Bed {
	b := mlx5Bed{bed: newSerialBed(t, reserving), nic: fakeverbs.NewNIC("mlx5_0")}
	b.target = &rdmaTarget{server: b.Server}
	b.Do(func(s *faketarget.Subsystem) { b.target.port = s.AddPort("rdma", "127.0.0.1", "4420") })
	b.Target.Transport, b.Modes, b.Overwrite = nvmeof.RDMA, modes, true

	fakeverbs.Profiles["mlx5"](b.nic)
	adapter := b.nic.Adapter()
	adapter.Open = new(fakemlx5.Host).Wrap(b.nic.Open)
	machine, system := &fakeverbs.Machine{Adapters: []fakeverbs.Adapter{adapter}, Accept: b.target.accept}, verbs.System
	verbs.System = func() verbs.Provider { return machine }
	t.Cleanup(func() {
		verbs.System = system
		if n, misuses := b.nic.Objects(), b.nic.Misuses(); n != 0 || len(misuses) > 0 {
			t.Errorf("%d objects are left on the NIC; misuses: %q", n, misuses)
		}
	})
	return b
}

func wantAdvice(t *testing.T, r Report, text string) {
	t.Helper()
	if !strings.Contains(strings.Join(r.Recommendations, "\n"), text) {
		t.Errorf("nothing recommends %q in:\n%v", text, r)
	}
}

func TestModesOfMLX5WithAndWithoutListKeys(t *testing.T) {
	b, cases := newMLX5Bed(t, rdmaclient.Direct, rdmaclient.ODP), 9
	if os.Getenv("VBR_SOAK") != "" {
		b.Modes, cases = nil, 21
	}
	var lists []int // that the NIC had been given when each case began
	b.Progress = progressFunc(func(text string) {
		if strings.HasPrefix(text, "Verifying") || strings.HasPrefix(text, "Measuring 1 ") {
			lists = append(lists, b.nic.Counts().Lists)
		}
	})
	r, err := b.run()
	t.Logf("\n%v", r)
	must(t, err)
	if len(r.Cases) != cases {
		t.Fatalf("%d cases", len(r.Cases))
	}
	for i, c := range r.Cases {
		if c.Result == RuledOut && strings.Contains(c.Detail, "locked-memory") {
			continue // as an ordinary user
		}
		bounced, without := strings.Contains(c.Settings, "bounce"), strings.Contains(c.Settings, "--no-list-keys")
		// A session's self-test makes a few lists of its own.
		usedLists := lists[i+1]-lists[i] > 20
		if c.Result != Passed || c.Reconnects == 0 || c.Discards == 0 || (c.BytesZeroCopy == 0) != bounced || c.ListKeys == (bounced || without) || usedLists != c.ListKeys {
			t.Errorf("%d lists in %+v", lists[i+1]-lists[i], c)
		}
		if i > 0 && !strings.HasPrefix(c.Settings, "--reg-modes "+c.RegMode) || i > 0 && !strings.Contains(c.Settings, "--protect "+c.Protection) {
			t.Errorf("%s ran as %s, %s", c.Settings, c.RegMode, c.Protection)
		}
	}
	if !slices.ContainsFunc(r.Measurements, func(m Measurement) bool { return m.Settings == "--no-list-keys" }) {
		t.Error("the gain from list keys was not measured")
	}
	wantAdvice(t, r, "with the protection window and list keys.")
}

func TestListKeysThatFailTheSelfTestAreNotUsed(t *testing.T) {
	b := newMLX5Bed(t, rdmaclient.ODP)
	b.nic.Flaws.ListsSwapEntries = true
	r, err := b.run()
	must(t, err)
	for _, c := range r.Cases {
		if c.Result != Passed || c.ListKeys || c.BytesZeroCopy == 0 || strings.Contains(c.Settings, "--no-list-keys") {
			t.Errorf("got %+v", c)
		}
	}
	wantAdvice(t, r, "list keys are broken on this device")
}

func TestListKeysThatFailOnlyUnderLoadFailTheRun(t *testing.T) {
	b := newMLX5Bed(t, rdmaclient.ODP)
	b.target.onListRead = func(data []byte) { data[len(data)-1] ^= 1 }
	r, err := b.run()
	wantError(t, r, err, "data corruption")
	for _, c := range r.Cases {
		if (c.Result == Passed) != strings.Contains(c.Settings, "--no-list-keys") {
			t.Errorf("got %+v", c)
		}
	}
	wantAdvice(t, r, "Add --no-list-keys: only cases with list keys failed.")
}
