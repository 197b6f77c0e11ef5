package rdmaclient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

// The results of a self-test.
const (
	Works       = "works"
	WholePages  = "whole pages only"
	Broken      = "broken"
	Unsupported = "unsupported"
)

// Verdict is what the self-test found out about a mode, about windows or about list keys.
type Verdict struct {
	Name   string `json:"name"`
	Result string `json:"result"`
	Detail string `json:"detail,omitempty"`
}

// plan is the part of a profile on which registrations depend.
type plan struct {
	results     [3]string // for pinned memory, ODP and implicit ODP
	windows     bool      // are in use
	bounded     bool      // a window opens its own range, not its whole region
	revokedFlag uint32    // marks a message that revoked a key; 0 if none does

	lists                bool // list keys are in use
	listsRevokedRemotely bool
}

func (p plan) protection() Protection {
	if p.windows {
		return ProtectWindow
	}
	return ProtectRegion
}

// profile is what a device has shown that it can do at one MTU.
type profile struct {
	plan
	pinned, odp, implicit, window, list Verdict

	costs   costs
	failure error // the test could not run at all
	cause   error // of an operation that failed, which need not be the device's fault
	tested  time.Time
}

func (p *profile) verdict(m Mode) Verdict {
	v := p.pinned
	switch m {
	case ODP:
		v = p.odp
	case ImplicitODP:
		v = p.implicit
	}
	v.Name = string(m)
	return v
}

// usable tells whether even bouncing is safe, with the protection asked for. It
// is where the test could not run: the admin queue's first answers show as much.
func (p *profile) usable(protect Protection) error {
	switch {
	case errors.Is(p.cause, unix.ENOMEM):
		// That says nothing about the device, and must not cost it a mode or its windows.
		return fmt.Errorf("self-test: %w", p.cause)
	case p.pinned.Result != Works && p.failure == nil:
		return fmt.Errorf("even with pinned memory %s: update the device's driver and firmware", p.pinned.Detail)
	case protect == ProtectWindow && !p.windows:
		return fmt.Errorf("--protect window cannot be met (%s): use --protect auto or region", p.window.Detail)
	}
	return nil
}

// selfTest moves known bytes between two queue pairs of the device, in each of
// the given modes, as the given protection would have it.
func selfTest(ctx context.Context, dev verbs.Device, path verbs.Path, modes []Mode, protect Protection, listKeys bool) profile {
	t := tester{ctx: ctx, dev: dev, path: path}
	t.tested = time.Now()
	info := dev.Info()
	t.pinned = t.moveData(Direct)
	if t.cause != nil {
		t.failure = errors.New(t.pinned.Detail)
	}
	if t.window = t.skip(info.Windows, protect != ProtectRegion, "type 2 memory windows"); t.window.Result == "" {
		t.testWindows()
	}
	t.window.Name = string(ProtectWindow)
	if t.odp = t.skip(info.ODP, slices.Contains(modes, ODP), "on-demand paging"); t.odp.Result == "" {
		t.odp = t.moveData(ODP)
	}
	if t.implicit = t.skip(info.ImplicitODP, slices.Contains(modes, ImplicitODP), "implicit on-demand paging"); t.implicit.Result == "" {
		t.implicit = t.moveData(ImplicitODP)
	}
	if t.list = t.skip(info.MaxListWork > 0, listKeys, "list keys"); t.list.Result == "" {
		t.testListKeys()
	}
	t.list.Name = "list-keys"
	if t.pinned.Result == Works {
		t.measureCosts()
	}
	t.results = [...]string{t.pinned.Result, t.odp.Result, t.implicit.Result}
	return t.profile
}

type tester struct {
	ctx  context.Context
	dev  verbs.Device
	path verbs.Path
	huge bool // the memory under test is a huge page
	profile
}

// skip returns the verdict on a feature that is not to be tested, if it is not.
func (t *tester) skip(claimed, wanted bool, feature string) Verdict {
	switch {
	case !claimed:
		return Verdict{Result: Unsupported, Detail: "the device has no " + feature}
	case !wanted:
		return Verdict{Result: Unsupported, Detail: "not asked for"}
	case t.pinned.Result != Works:
		return t.pinned
	}
	return Verdict{}
}

// broken is the verdict after a failed loopback test.
func (t *tester) broken(err error) Verdict {
	if !errors.As(err, new(wrongResult)) {
		t.cause = err
	}
	return Verdict{Result: Broken, Detail: fmt.Sprintf("the self-test at MTU %d failed: %v", t.path.MTU, err)}
}

const (
	page     = 4096
	hugePage = 2 << 20
)

func (t *tester) moveData(mode Mode) Verdict {
	if err := t.loopbackTest(mode, func(r *testbed) error {
		err := r.exchange(span{page, page}, span{2 * page, 4 * page})
		if err != nil || mode.pins() {
			return err
		}
		// Unpinned memory has no watch, so the device itself must notice this.
		if err := r.discard(); err != nil {
			return err
		}
		return r.exchange(span{page, 2 * page})
	}); err != nil {
		return t.broken(err)
	}
	if err := t.loopbackTest(mode, func(r *testbed) error {
		odd := []span{{page + 512, 512}, {2*page - 701, 1024}, {3*page + 1, 3 * page}}
		if err := r.exchange(odd...); err != nil {
			return err
		}
		return r.gather(odd[:min(2, t.dev.Info().MaxSGEs)])
	}); err != nil {
		v := t.broken(err)
		v.Result = WholePages
		return v
	}
	return Verdict{Result: Works}
}

// testWindows turns windows on if they carry data, and keep a peer out when and
// where they should.
func (t *tester) testWindows() {
	t.windows = true
	if t.window = t.moveData(Direct); t.window.Result != Works {
		t.window.Result, t.windows = Broken, false
		// Broadcom's kernel driver claims windows, and its library has none. Others have only type 1.
		if errors.Is(t.cause, errNoWindow) && !errors.Is(t.cause, unix.ENOMEM) {
			t.window, t.cause = Verdict{Result: Unsupported, Detail: "the device's library has no type 2 memory windows"}, nil
		}
		return
	}
	at := span{page, page}
	err := t.loopbackTest(Direct, func(r *testbed) error {
		if err := r.bind(at, verbs.RemoteWrite); err != nil {
			return err
		}
		if err := r.revoke(); err != nil {
			return err
		}
		return r.refuses(at, "a revoked window still let the peer write")
	})
	if err == nil {
		err = t.loopbackTest(Direct, func(r *testbed) error {
			if err := r.bind(at, verbs.RemoteRead); err != nil {
				return err
			}
			return r.refuses(at, "a window for reading let the peer write")
		})
	}
	if err != nil {
		t.window, t.windows = t.broken(err), false
		return
	}
	// Without this the target is not asked to revoke keys, and we do it ourselves.
	_ = t.loopbackTest(Direct, func(r *testbed) error {
		flag, err := r.revokeRemotely(at)
		if err == nil && r.refuses(at, "") == nil {
			t.revokedFlag = flag
		}
		return err
	})
	t.bounded = nil == t.loopbackTest(Direct, func(r *testbed) error {
		if err := r.bind(at, verbs.RemoteWrite); err != nil {
			return err
		}
		return r.refuses(span{3 * page, page}, "")
	})
	if !t.bounded {
		t.window.Detail = "a key opens the whole registration that it is bound to, while its command runs"
	}
}
