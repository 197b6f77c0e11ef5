//go:build e2e

package host

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The volumes of a namedVolumes target, whose third namespace has no identifier.
const (
	reservableVolume = "uuid.ab000000-0000-0000-0000-000000000001"
	plainVolume      = "eui.cd00000000000002"
)

// namedVolumes is a target with three namespaces, and a host with locks of its own.
type namedVolumes struct {
	*faketarget.Server
	port    *faketarget.Listener
	lockDir string
	t       *testing.T
}

func newNamedVolumes(t *testing.T) namedVolumes {
	subsystem := faketarget.New("nqn.2026-01.test:volumes")
	subsystem.AddNamespace(faketarget.Namespace{ID: 1, Size: 1 << 20, UUID: [16]byte{0xab, 15: 1}, Reservations: true})
	subsystem.AddNamespace(faketarget.Namespace{ID: 2, Size: 2 << 20, EUI64: [8]byte{0xcd, 7: 2}})
	subsystem.AddNamespace(faketarget.Namespace{ID: 3, Size: 3 << 20})
	server := faketarget.Serve(t, subsystem, faketarget.Framing{})
	return namedVolumes{server, server.Listen(), rig.Dir(t), t}
}

func (v namedVolumes) url(volume string) string { return v.port.URL() + "/" + volume }

func (v namedVolumes) sidecar(volume string, flags ...string) *rig.Sidecar {
	return rig.NewSidecar(v.t, append([]string{"--target", v.url(volume), "--lock-dir", v.lockDir}, flags...)...)
}

func (v namedVolumes) serve(volume string, flags ...string) *faultrig.Disk {
	v.t.Helper()
	sidecar := v.sidecar(volume, flags...)
	sidecar.Start()
	return faultrig.Attach(v.t, sidecar)
}

// want runs a command on this host, and expects its exit code and some of its words.
func (v namedVolumes) want(code int, args []string, texts ...string) {
	v.t.Helper()
	wantCommand(v.t, code, append(args, "--lock-dir", v.lockDir), texts...)
}

func wantCommand(t *testing.T, code int, args []string, texts ...string) string {
	t.Helper()
	r := rig.Try(t, rig.Binary(t), args...)
	out := strings.Join(strings.Fields(r.Stdout+r.Stderr), " ")
	if r.Code != code {
		t.Errorf("%s: exit code %d, want %d:\n%s%s", args, r.Code, code, r.Stdout, r.Stderr)
	}
	for _, text := range texts {
		if !strings.Contains(out, text) {
			t.Errorf("%s does not say %q:\n%s%s", args, text, r.Stdout, r.Stderr)
		}
	}
	return out
}

func (v namedVolumes) holder() (r faketarget.Registrant, held bool) {
	v.Do(func(s *faketarget.Subsystem) { r, held = s.Namespace(1).Holder() })
	return r, held
}

var otherProgram = faketarget.Registrant{HostID: [16]byte{9}, Key: 0x1234}

func (v namedVolumes) reserveForOtherProgram() {
	v.Do(func(s *faketarget.Subsystem) { s.Namespace(1).Reserve(otherProgram) })
}

func TestDiscoverByIDListsEachNamespace(t *testing.T) {
	t.Parallel()
	v := newNamedVolumes(t)
	dead := fmt.Sprint(rig.FreePort(t))
	v.Do(func(s *faketarget.Subsystem) { s.AddPort("tcp", "127.0.0.1", dead) })
	address := "nvme+tcp://" + v.port.Address()
	r := rig.Try(t, rig.Binary(t), "discover", "--by-id", address)
	if want := v.url(reservableVolume) + "\n" + v.url(plainVolume) + "\n" + v.url("3") + "\n"; r.Code != 0 || r.Stdout != want ||
		!strings.Contains(r.Stderr, v.url("3")+" has no identifier") || !strings.Contains(r.Stderr, "incomplete: nvme+tcp://127.0.0.1:"+dead) {
		t.Errorf("got %+v, want:\n%s", r, want)
	}
	var entries []struct {
		URL, Volume string
		Size        uint64
	}
	err := json.Unmarshal([]byte(rig.Try(t, rig.Binary(t), "discover", "--by-id", "--json", address).Stdout), &entries)
	if err != nil || len(entries) != 3 || entries[1].URL != v.url(plainVolume) || entries[1].Volume != plainVolume || entries[1].Size != 2<<20 {
		t.Errorf("got %+v, %v", entries, err)
	}
}

func TestAURLByIdentityServesOnlyThatVolume(t *testing.T) {
	t.Parallel()
	v := newNamedVolumes(t)
	disk := v.serve(strings.ToUpper(plainVolume), "--discover")
	disk.Write(0, 'a')
	v.Do(func(s *faketarget.Subsystem) {
		if got := s.Namespace(2).Read(0, 512); got[0] != 'a' {
			t.Errorf("the volume starts with %q", got[:4])
		}
	})
	second := v.Listen().URL()
	wantCommand(t, 1, []string{"set", disk.Socket, "--add-path", second + "/" + reservableVolume}, "another disk")
	wantCommand(t, 0, []string{"set", disk.Socket, "--add-path", second + "/" + plainVolume})
	disk.UntilLive(2)

	// Not even the only namespace stands in for a volume that is missing.
	v.Do(func(s *faketarget.Subsystem) { s.RemoveNamespace(1); s.RemoveNamespace(3) })
	v.sidecar(reservableVolume).WantRefusal(1, reservableVolume)
	v.want(1, []string{"doctor", v.url(reservableVolume)}, "FAIL namespace")
	v.sidecar(plainVolume, "--target", second+"/2").WantRefusal(2, "end each URL in /"+plainVolume)
}

func TestStatusNamesTheProtectionInForce(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ volume, flags, protection, durability string }{
		{reservableVolume, "--single-writer=Require --fua=trust", "reservation", "fua"},
		{plainVolume, "--fua=flush", "lock", "flush"},
		{reservableVolume, "--single-writer=off --cache=writeback", "none", "writeback"},
		{reservableVolume, "--read-only --fua=trust", "none", "fua"},
	} {
		v := newNamedVolumes(t)
		v.Do(func(s *faketarget.Subsystem) { s.VWC = true })
		disk := v.serve(c.volume, strings.Fields(c.flags)...)
		disk.Expect(0, 0)
		s := disk.Status()
		if _, held := v.holder(); held != (c.protection == "reservation") || s.Text("volume") != c.volume ||
			s.Text("writer.protection") != c.protection || s.Text("durability") != c.durability {
			t.Errorf("%+v: reserved %t, with the status %s", c, held, s)
		}
		out := wantCommand(t, 0, []string{"status", disk.Socket}, c.volume, control.DescribeProtection(c.protection))
		if strings.Contains(out, control.DescribeDurability(c.durability)) == strings.Contains(c.flags, "read-only") {
			t.Errorf("%+v: status should describe the writes of a writable disk only: %s", c, out)
		}
	}
	newNamedVolumes(t).sidecar(plainVolume, "--single-writer", "require").WantRefusal(1, "reservations")
}

func TestStatusOfAVMThatWaitsNamesTheHolder(t *testing.T) {
	t.Parallel()
	v := newNamedVolumes(t)
	first := v.serve(plainVolume)
	first.Write(0, 'a')
	second := v.serve(plainVolume)
	write := second.Begin(0, frontend.TypeWrite, 0, 'b')
	second.Until("the holder's name", func(s control.Status) bool { return strings.Contains(s.Writer.Problem, first.Socket) })
	if out := wantCommand(t, 1, []string{"status", second.Socket}, "waits for the volume"); strings.Contains(out, "no path is usable") {
		t.Error("status blames the paths")
	}
	v.want(0, []string{"volume", "status", v.url(plainVolume)}, first.Socket, "A VM on this host")
	v.want(0, []string{"doctor", v.url(plainVolume)}, first.Socket)
	first.VM.Close()
	second.Must(write.Wait())
	wantCommand(t, 0, []string{"status", second.Socket}, "holds the volume")
}

func TestOnlyTakeEvictsAnotherProgram(t *testing.T) {
	t.Parallel()
	v := newNamedVolumes(t)
	url, dead := v.url(reservableVolume), v.Listen()
	dead.Down()
	v.want(0, []string{"volume", "Status", "--target", dead.URL(), "--target", url}, url, "Reserved by nobody", "The volume is free")
	v.want(1, []string{"volume", "status", dead.URL()}, "connect to "+dead.Address())
	v.reserveForOtherProgram()
	v.want(0, []string{"volume", "status", url}, "1234", "Another program")
	v.want(0, []string{"volume", "status", url, "--json"}, `"holder": true, "ours": false`)
	v.want(1, []string{"volume", "release", url}, "take")
	if r, _ := v.holder(); r != otherProgram {
		t.Fatalf("the holder is now %+v", r)
	}

	v.want(0, []string{"volume", "take", url}, "Removed", "1234", "reserved for this host")
	if r, held := v.holder(); !held || r == otherProgram {
		t.Fatalf("after take, the holder is %+v", r)
	}
	v.want(0, []string{"volume", "release", url}, "The volume is free")
	if r, held := v.holder(); held {
		t.Errorf("after release, the holder is %+v", r)
	}
}

func TestVolumeCommandNamesWhatIsMissing(t *testing.T) {
	t.Parallel()
	for args, text := range map[string]string{
		"": "status, take or release", "grab": "status, take or release", "take": "--target URL", "status vm1": "not the URL", "take null://1G": "no volume",
		"take nvme+tcp://127.0.0.1:1/a/1 nvme+tcp://127.0.0.1:1/a/2": "another disk",
	} {
		wantCommand(t, 2, strings.Fields("volume "+args), text)
	}
}

func TestDoctorWarnsOfWeakProtection(t *testing.T) {
	t.Parallel()
	v := newNamedVolumes(t)
	v.want(0, []string{"doctor", v.url(reservableVolume)}, "ok identifier", "ok one writer a reservation", "ok holder nobody", "ok writes durable")
	v.want(0, []string{"doctor", v.url("2")}, "WARN one writer", "resv_enable", "use "+v.url(plainVolume))
	v.want(1, []string{"doctor", v.url(plainVolume), "--single-writer", "require"}, "FAIL one writer")
	v.want(0, []string{"doctor", v.url("3")}, "WARN identifier", "give it a UUID")
	v.reserveForOtherProgram()
	v.want(0, []string{"doctor", v.url(reservableVolume)}, "WARN holder", "1234", "volume take")
}

func TestSingleWriterOnLocalDisks(t *testing.T) {
	t.Parallel()
	file := rig.File(t, 1<<20)
	rig.NewSidecar(t, "--blk-file", file, "--single-writer", "require").WantRefusal(2, "reservations")
	rig.NewSidecar(t, "--target", "null:1G", "--single-writer", "require").WantRefusal(2, "reservations")

	first, second := faultrig.Start(t, "--blk-file", file, "--single-writer", "off"), faultrig.Start(t, "--blk-file", file, "--single-writer", " OFF")
	first.Write(0, 'a')
	second.Write(1, 'b')
	first.Expect(1, 'b')
	alone := faultrig.Start(t, "--blk-file", rig.File(t, 1<<20))
	alone.Write(0, 'a')
	if shared, locked := first.Now().Writer, alone.Now().Writer; shared.Protection != "none" || locked.Protection != "lock" || locked.State != "held" {
		t.Errorf("a shared file has %+v, and another %+v", shared, locked)
	}
}
