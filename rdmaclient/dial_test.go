package rdmaclient

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/fakeverbs"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

func answer(private []byte, err error) func(*fixture) {
	return func(f *fixture) {
		f.machine.Accept = func(context.Context, fakeverbs.Peer) ([]byte, func(), error) { return private, nil, err }
	}
}

func route(err error) func(*fixture) {
	return func(f *fixture) { f.machine.Route = func(verbs.Route) (int, error) { return 0, err } }
}

func TestDialFailuresNameCauseAndCure(t *testing.T) {
	reject := func(reason int, private ...byte) func(*fixture) {
		return answer(nil, &verbs.RejectError{Reason: reason, Private: private})
	}
	for _, tc := range []struct {
		change      func(*fixture)
		cause, cure string
	}{
		{func(f *fixture) { f.machine.Adapters = nil }, "no RDMA device found", "rdma link add"},
		{func(f *fixture) { f.machine.NoCM = true }, "RDMA CM is unavailable", "modprobe rdma_ucm"},
		{route(unix.ENETUNREACH), "no route to 192.0.2.1", "ip route get 192.0.2.1"},
		{route(unix.ENODEV), "no RDMA device is on the route", "rdma link"},
		{route(unix.ETIMEDOUT), "within 1.5s", "--resolve-timeout"},
		{answer(nil, context.DeadlineExceeded), "no answer", "4791"},
		{reject(verbs.RejectNoListener), "nothing is listening", "start the target"},
		{reject(-int(unix.ECONNREFUSED)), "nothing is listening", "start the target"},
		{reject(verbs.RejectByConsumer, 0, 0, 4, 0), "too deep", "--queue-size"},
		{reject(-int(unix.ECONNREFUSED), 0, 0, 4, 0), "too deep", "--queue-size"},
		{reject(verbs.RejectByConsumer, 0, 0, 6, 0), "out of resources", "its log"},
		{reject(verbs.RejectByConsumer, 0), "reason 28", "log"},
		{answer(nil, nil), "does not speak NVMe", "port"},
		{answer([]byte{0, 0, 1, 0}, nil), "queue of 1 entries", "port"},
		{func(f *fixture) {
			f.limit = 64 << 10
			f.nic.OnRegister = func(mem []byte, _ verbs.Access) error {
				if len(mem) == minPool {
					return unix.ENOMEM
				}
				return nil
			}
		}, "limit is 64 KiB", "LimitMEMLOCK"},
	} {
		f := setup{tc.change}.apply(t).start(Options{})
		_, err := f.tryDial(ioQueue)
		f.wantError(err, tc.cause, tc.cure)
	}
}

func TestDialGivesUpWithItsContext(t *testing.T) {
	f := newFixture(t)
	ctx, cancel := context.WithCancel(t.Context())
	f.machine.Accept = func(ctx context.Context, _ fakeverbs.Peer) ([]byte, func(), error) {
		cancel()
		<-ctx.Done()
		return nil, nil, ctx.Err()
	}
	if _, err := f.start(Options{}).client.Dialer("::1", 4420).Dial(ctx, ioQueue); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

// lossy has the target ignore connection requests for which answer returns errLost.
func (f *fixture) lossy(answer func(ctx context.Context, request int32) error) {
	requests := new(atomic.Int32)
	f.env.resend = 10 * time.Millisecond
	f.machine.Accept = func(ctx context.Context, peer fakeverbs.Peer) ([]byte, func(), error) {
		err := answer(ctx, requests.Add(1))
		if errors.Is(err, errLost) {
			<-ctx.Done()
			err = ctx.Err()
		}
		return append([]byte{0, 0}, peer.Request[4:6]...), nil, err
	}
}

var errLost = errors.New("lost")

// The fixture checks that the connections which lose are closed.
func TestConnectAsksAgain(t *testing.T) {
	refused := &verbs.RejectError{Reason: verbs.RejectByConsumer}
	for name, tc := range map[string]struct{ first, later error }{
		"the first request is lost":                {errLost, nil},
		"a slow target takes both":                 {nil, nil},
		"a slow target refuses the second as such": {nil, refused},
	} {
		t.Run(name, func(t *testing.T) {
			f, second := newFixture(t), make(chan struct{})
			f.lossy(func(_ context.Context, request int32) error {
				switch request {
				case 1:
					<-second
					time.Sleep(20 * time.Millisecond)
					return tc.first
				case 2:
					close(second)
				}
				return tc.later
			})
			conn, err := f.start(Options{}).tryDial(ioQueue)
			f.must(err)
			f.must(conn.Close())
		})
	}
}

func TestResolvingOutlastsALostPacket(t *testing.T) {
	f, tries := newFixture(t), 0
	f.machine.Route = func(verbs.Route) (int, error) {
		if tries++; tries < 3 {
			return 0, unix.ETIMEDOUT
		}
		return 0, nil
	}
	f.start(Options{}).dial()
}

func TestWhatTheTargetIsAsked(t *testing.T) {
	f := newFixture(t)
	var got verbs.Route
	f.machine.Route = func(r verbs.Route) (int, error) { got = r; return 0, nil }
	l := f.start(Options{Source: netip.MustParseAddr("192.0.2.9"), TrafficClass: 106, ACKTimeout: 60 * time.Millisecond}).dial()
	want := verbs.Route{
		Source: netip.MustParseAddr("192.0.2.9"), Destination: netip.MustParseAddrPort("192.0.2.1:4420"),
		Timeout: 500 * time.Millisecond, TrafficClass: 106, ACKTimeout: 14,
	}
	if got != want {
		t.Errorf("route %+v", got)
	}
	if want := append([]byte{0, 0, 1, 0, 32, 0, 31, 0, 7, 0}, make([]byte, 22)...); !bytes.Equal(l.far.Request, want) {
		t.Errorf("private data %x", l.far.Request)
	}
	for granted, want := range map[byte]int{8: 8, 200: 32} {
		if size, err := grantedSize([]byte{0, 0, granted, 0}, 32); size != want || err != nil {
			t.Errorf("granted %d: %d, %v", granted, size, err)
		}
	}
}

func TestIOQueuesFollowTheAdminQueue(t *testing.T) {
	f := newFixture(t)
	a, b := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	answers := []netip.Addr{b, a}
	f.env.lookUp = func(context.Context, string) ([]netip.Addr, error) {
		slices.Reverse(answers) // as a name server does in turn
		return slices.Clone(answers), nil
	}
	var got []netip.Addr
	f.machine.Route = func(r verbs.Route) (int, error) { got = append(got, r.Destination.Addr()); return 0, nil }
	d, admin := f.start(Options{}).client.Dialer("storage.example", 4420), nvme.QueueSpec{Size: 32}
	for _, spec := range []nvme.QueueSpec{admin, ioQueue, admin, ioQueue} {
		conn, err := d.Dial(t.Context(), spec)
		f.must(err)
		f.must(conn.Close())
	}
	if want := []netip.Addr{a, a, b, b}; !slices.Equal(got, want) {
		t.Errorf("dialed %v, want %v", got, want)
	}
}

func TestPoolsLeaveRoomForTheRingsOfHardware(t *testing.T) {
	const queues, onMLX5 = 8, 512<<10 + 128<<10 // for 128 entries of 16 descriptors
	f := setup{limit(8 * mib)}.apply(t).start(Options{})
	for range queues {
		f.dialQueue(nvme.QueueSpec{ID: 1, Size: 128, CapsuleBytes: 4096, Descriptors: 16})
	}
	// The last MiB is for admin queues, capsules and the self-test.
	if pools := f.client.Status().PoolBytes; pools+queues*onMLX5 > 7*mib {
		t.Errorf("pools of %d bytes leave too little of the limit", pools)
	}
}

func TestChoiceOfSource(t *testing.T) {
	at := func(address, device string, port, index int, gid string, near bool) source {
		return source{netip.MustParsePrefix(address), device, port, verbs.GID{Index: index, Value: netip.MustParseAddr(gid)}, near}
	}
	all := []source{
		at("10.0.0.1/24", "far", 1, 2, "::ffff:10.0.0.1", false),
		at("10.0.0.1/24", "far", 1, 3, "::ffff:10.0.0.1", false),
		at("10.0.0.2/24", "near", 1, 3, "::ffff:10.0.0.2", true),
		at("10.0.1.2/24", "near", 2, 5, "::ffff:10.0.1.2", true),
		at("fd00::2/64", "near", 2, 7, "fd00::2", true),
		at("10.0.2.3/24", "ib", 1, 0, "fec0:0:0:7::1234", false),
	}
	five := 5
	for _, tc := range []struct {
		opts Options
		to   string
		want []string // "" follows the route
	}{
		{Options{}, "10.0.0.9", []string{"10.0.0.2", ""}},
		{Options{}, "10.0.1.9", []string{""}},
		{Options{}, "172.16.0.1", []string{""}},
		{Options{Source: netip.MustParseAddr("10.0.0.1")}, "10.0.0.9", []string{"10.0.0.1"}},
		{Options{Device: "far"}, "10.0.0.9", []string{"10.0.0.1"}},
		{Options{Device: "near"}, "10.0.1.9", []string{"10.0.1.2", "10.0.0.2"}},
		{Options{Port: 2}, "fd00::9", []string{"fd00::2"}},
		{Options{GIDIndex: &five}, "10.0.0.9", []string{"10.0.1.2"}},
		{Options{GID: netip.MustParseAddr("10.0.0.1")}, "10.0.0.9", []string{"10.0.0.1"}},
		{Options{SubnetPrefix: netip.MustParsePrefix("fec0:0:0:7::/64")}, "10.0.0.9", []string{"10.0.2.3"}},
		{Options{Device: "far"}, "fd00::9", nil},
		{Options{Device: "absent"}, "10.0.0.9", nil},
		{Options{Source: netip.MustParseAddr("10.0.0.1")}, "fd00::9", nil},
	} {
		ranked, err := tc.opts.rank(all, netip.MustParseAddr(tc.to))
		var got []string
		for _, s := range ranked {
			text, _ := s.address.Addr().MarshalText()
			got = append(got, string(text))
		}
		if !slices.Equal(got, tc.want) || (err != nil) != (tc.want == nil) {
			t.Errorf("%+v to %s: %q, %v", tc.opts, tc.to, got, err)
		}
	}
}

func TestBadOptions(t *testing.T) {
	for want, opts := range map[string]Options{
		"not a registration mode": {Modes: []Mode{"fast"}},
		"named twice":             {Modes: []Mode{ODP, Bounce, ODP}},
		"not a protection":        {Protect: "none"},
		"through windows":         {Modes: []Mode{ImplicitODP}, Protect: ProtectRegion},
		"ACK timeout":             {ACKTimeout: 3 * time.Hour},
	} {
		_, err := New(opts)
		newFixture(t).wantError(err, want)
	}
}
