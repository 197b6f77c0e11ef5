package qualify

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

const volumeSize = 2 * units.MiB

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// bed is a target with one volume, and the options of a short run on it.
type bed struct {
	*faketarget.Server
	Options
	t        *testing.T
	listener *faketarget.Listener
	volume   *faketarget.Namespace
}

func newBed(t *testing.T, like faketarget.Namespace) *bed {
	t.Parallel()
	return newSerialBed(t, like)
}

func newSerialBed(t *testing.T, like faketarget.Namespace) *bed {
	like.Size, like.UUID = volumeSize, [16]byte{1}
	subsystem := faketarget.New("nqn.2026-01.example:scratch")
	b := &bed{t: t, volume: subsystem.AddNamespace(like), Server: faketarget.Serve(t, subsystem, faketarget.Framing{})}
	b.listener = b.Listen()
	target, err := nvmeof.Parse(b.listener.URL())
	must(t, err)
	b.Options = Options{Target: target, Duration: 10 * time.Millisecond, NVMe: nvme.Options{LockDir: t.TempDir(), FenceTime: 50 * time.Millisecond}}
	return b
}

var reserving = faketarget.Namespace{Reservations: true}

func (b *bed) run() (Report, error) { return Run(b.t.Context(), b.Options) }

func (b *bed) fill() (data []byte) {
	data = make([]byte, volumeSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	b.Do(func(*faketarget.Subsystem) { b.volume.Write(0, data) })
	return data
}

func (b *bed) contents() (data []byte) {
	b.Do(func(*faketarget.Subsystem) { data = b.volume.Read(0, volumeSize) })
	return data
}

// countIO counts the commands that match, other than those about reservations.
func (b *bed) countIO(opcodes ...uint8) *atomic.Uint64 {
	var n atomic.Uint64
	b.Intercept(func(c *faketarget.Call) bool {
		if slices.ContainsFunc(opcodes, c.IsIO) {
			n.Add(1)
		}
		return false
	})
	return &n
}

var changing = []uint8{spec.IOWrite, spec.IOWriteZeroes, spec.IODataset}

// wantNothingLeft looks at the volume as the next user would.
func (b *bed) wantNothingLeft() {
	b.t.Helper()
	o := b.NVMe
	o.Subsystem = b.Target.Subsystem
	v, err := nvme.InspectVolume(b.t.Context(), nvmeof.Transports{}.Dialer(b.Target), o)
	if err != nil || len(v.Registrants) > 0 || v.LockHolder != "" {
		b.t.Errorf("the run has left %+v, %v", v, err)
	}
}

// startVM takes the volume as a sidecar does, on this host or on another.
func (b *bed) startVM(lockDir string) *nvme.Host {
	host, err := nvme.Open(b.t.Context(), []nvme.Dialer{nvmeof.Transports{}.Dialer(b.Target)}, nvme.Options{Subsystem: b.Target.Subsystem, LockDir: lockDir})
	must(b.t, err)
	b.t.Cleanup(func() { host.Close() })
	host.Attach(block.Client{})
	must(b.t, host.Start())
	return host
}

// progressFunc sees each step as it begins.
type progressFunc func(text string)

func (f progressFunc) Write(text []byte) (int, error) { f(string(text)); return len(text), nil }

func wantError(t *testing.T, r Report, err error, text string) {
	t.Helper()
	if err == nil || r.OK || !strings.Contains(err.Error(), text) || r.Error != err.Error() {
		t.Fatalf("got %v, want %q, in:\n%v", err, text, r)
	}
}

func TestRunVerifiesAndMeasures(t *testing.T) {
	b := newBed(t, faketarget.Namespace{Reservations: true, BlockSize: 4096})
	before := b.fill()
	var progress strings.Builder
	b.Overwrite, b.Progress = true, &progress
	r, err := b.run()
	must(t, err)
	t.Logf("%s\n%v", &progress, r)
	for _, c := range r.Cases {
		if c.Result != Passed || c.Reconnects == 0 || c.BytesWritten == 0 || c.BytesChecked == 0 || c.Requests < leastRequests {
			t.Errorf("got %+v", c)
		}
	}
	for _, m := range r.Measurements {
		if x := m.Result; x.IOPS == 0 || x.Latency.P50 == 0 || x.BackendPerRequest == 0 {
			t.Errorf("got %+v", m)
		}
	}
	if !r.OK || len(r.Cases) != 3 || len(r.Measurements) != 8 || !strings.Contains(progress.String(), "Verifying 3 of 3, --copy always: passed\n") {
		t.Errorf("%d cases and %d measurements", len(r.Cases), len(r.Measurements))
	}
	if !bytes.Equal(b.contents()[:spared], before[:spared]) {
		t.Error("the start of the volume has changed")
	}
	b.wantNothingLeft()
}

func TestRunOnlyReadsUnlessTold(t *testing.T) {
	b := newBed(t, reserving)
	b.fill()
	changes := b.countIO(append(changing, spec.IOReservationRegister)...)
	r, err := b.run()
	must(t, err)
	if text := r.String(); changes.Load() > 0 || !strings.Contains(text, "give --overwrite") || strings.Contains(text, "only zeroes") || !strings.HasSuffix(text, "for reads only.\n") {
		t.Errorf("%d changes, and:\n%v", changes.Load(), r)
	}
	if c := r.Cases[1]; c.BytesChecked == 0 || c.Reconnects != 1 || len(r.Measurements) != 5 {
		t.Errorf("got %+v, and %d measurements", c, len(r.Measurements))
	}
}

func TestFaultsFailTheRun(t *testing.T) {
	flipBit := func(c *faketarget.Call) {
		cqe, _ := c.Execute()
		c.Data[len(c.Data)/2] ^= 1
		c.Respond(cqe)
	}
	for name, c := range map[string]struct {
		overwrite bool
		opcode    uint8
		fault     func(*faketarget.Call)
		want      string
	}{
		"wrong bit":            {true, spec.IORead, flipBit, "data corruption"},
		"wrong bit, read only": {false, spec.IORead, flipBit, "data corruption"},
		"lost write":           {true, spec.IOWrite, func(c *faketarget.Call) { c.Fail(spec.StatusOK) }, "data corruption"},
		"refused read":         {false, spec.IORead, func(c *faketarget.Call) { c.Fail(spec.StatusInvalidField | spec.DoNotRetry) }, "I/O error"},
		"broken connection":    {false, spec.IORead, func(c *faketarget.Call) { c.Listener.Cut() }, "broke by itself"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, reserving)
			b.fill()
			// Only the second case has the fault, so the others must pass.
			var faulty atomic.Bool
			b.Overwrite, b.Progress = c.overwrite, progressFunc(func(text string) { faulty.Store(strings.Contains(text, "Verifying 2")) })
			b.Intercept(func(call *faketarget.Call) bool {
				hit := faulty.Load() && call.IsIO(c.opcode)
				if hit {
					c.fault(call)
				}
				return hit
			})
			r, err := b.run()
			wantError(t, r, err, c.want)
			if got := r.Cases[0].Result + r.Cases[1].Result + r.Cases[2].Result; got != Passed+Failed+Passed || len(r.Measurements) > 0 ||
				r.Recommendations[0] != "Do not serve a VM with --copy avoid." {
				t.Errorf("got:\n%v", r)
			}
			b.wantNothingLeft()
		})
	}
}

func TestWrongDataAfterTheReconnectFailsTheRun(t *testing.T) {
	b := newBed(t, reserving)
	b.fill()
	// Each case connects twice before its cut: to look at the volume, and for its session.
	var connects atomic.Int64
	b.Progress = progressFunc(func(text string) {
		if connects.Store(-100); strings.Contains(text, "Verifying 2") {
			connects.Store(0)
		}
	})
	b.Intercept(func(c *faketarget.Call) bool {
		if c.IsAdmin(spec.AdminIdentify) && c.Entry[40] == 1 { // of the controller
			connects.Add(1)
		}
		if connects.Load() < 3 || !c.IsIO(spec.IORead) {
			return false
		}
		cqe, _ := c.Execute()
		clear(c.Data)
		c.Respond(cqe)
		return true
	})
	r, err := b.run()
	wantError(t, r, err, "across a reconnect")
}

func TestVolumeInUseIsNotTouched(t *testing.T) {
	for name, c := range map[string]struct {
		like faketarget.Namespace
		use  func(*bed)
	}{
		"VM on this host":    {faketarget.Namespace{}, func(b *bed) { b.startVM(b.NVMe.LockDir) }},
		"VM on another host": {reserving, func(b *bed) { b.startVM(b.t.TempDir()) }},
		"paused VM":          {reserving, func(b *bed) { b.startVM(b.NVMe.LockDir).Stop() }},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, c.like)
			c.use(b)
			commands := b.countIO(append(changing, spec.IORead, spec.IOReservationAcquire)...)
			for _, b.Overwrite = range []bool{false, true} {
				b.Force = b.Overwrite
				r, err := b.run()
				wantError(t, r, err, "the volume is in use")
			}
			if commands.Load() > 0 {
				t.Errorf("%d commands reached the volume", commands.Load())
			}
		})
	}
}

func TestRunEndsWhenAVMArrivesBetweenSessions(t *testing.T) {
	b := newBed(t, reserving)
	var commands *atomic.Uint64
	b.Overwrite, b.Progress = true, progressFunc(func(text string) {
		if strings.Contains(text, "Verifying 2") {
			b.startVM(t.TempDir()).Stop()
			commands = b.countIO(append(changing, spec.IOReservationAcquire)...)
		}
	})
	r, err := b.run()
	wantError(t, r, err, "the volume is in use")
	if len(r.Cases) != 2 || r.Cases[1].Result != Unfinished || commands.Load() > 0 {
		t.Errorf("%d commands, and:\n%v", commands.Load(), r)
	}
}

// start runs until the first write, and returns a function that waits for the end.
func (b *bed) start(ctx context.Context) (wait func() (Report, error)) {
	b.Overwrite, b.Duration = true, time.Hour
	writes := b.countIO(spec.IOWrite)
	wait = sync.OnceValues(func() (Report, error) { return Run(ctx, b.Options) })
	ended := make(chan struct{})
	go func() { _, _ = wait(); close(ended) }()
	for writes.Load() == 0 {
		select {
		case <-ended:
			b.t.Fatal(wait())
		case <-time.After(time.Millisecond):
		}
	}
	return wait
}

func TestRunYieldsToAVMThatWaits(t *testing.T) {
	b := newBed(t, reserving)
	wait := b.start(t.Context())
	b.startVM(t.TempDir())
	r, err := wait()
	wantError(t, r, err, "in use or wanted")
}

func TestInterruptionLeavesNothing(t *testing.T) {
	b := newBed(t, reserving)
	ctx, interrupt := context.WithCancel(t.Context())
	wait := b.start(ctx)
	interrupt()
	if _, err := wait(); !errors.Is(err, ErrInterrupted) || err.Error() != "interrupted" {
		t.Errorf("got %v", err)
	}
	b.wantNothingLeft()
}

func TestInterruptionWaitsForWritesThatTheTargetHolds(t *testing.T) {
	b := newBed(t, reserving)
	b.NVMe.FenceTime = time.Second
	ctx, interrupt := context.WithCancel(t.Context())
	wait := b.start(ctx)
	held := b.Hold(func(c *faketarget.Call) bool { return c.IsIO(spec.IOWrite) })
	for len(held.Calls()) == 0 {
		time.Sleep(time.Millisecond)
	}
	interrupt()
	defer time.AfterFunc(grace+time.Second, held.Release).Stop()
	if _, err := wait(); err == nil || err.Error() != "interrupted" {
		t.Errorf("got %v", err)
	}
	b.wantNothingLeft()
}

func TestRunSaysWhatALostTargetLeaves(t *testing.T) {
	b := newBed(t, reserving)
	wait := b.start(t.Context())
	b.listener.Down()
	r, err := wait()
	if wantError(t, r, err, "may still be reserved"); !r.LeftReserved {
		t.Errorf("got %+v", r)
	}
}

func TestDataWithoutReservationsNeedsForce(t *testing.T) {
	b := newBed(t, faketarget.Namespace{})
	b.Overwrite = true
	for range 2 { // the first run's data is no obstacle
		_, err := b.run()
		must(t, err)
	}
	before := b.fill()
	r, err := b.run()
	if wantError(t, r, err, "add --force"); !bytes.Equal(b.contents(), before) {
		t.Error("the volume has changed")
	}
	b.Force = true
	_, err = b.run()
	must(t, err)
	// Nothing but the volume's lock, which says that its last holder left in good order.
	files, err := os.ReadDir(b.NVMe.LockDir)
	if must(t, err); len(files) != 1 || b.startVM(b.NVMe.LockDir).Status().Writer.State != nvme.WriterHeld {
		t.Errorf("the next VM has to wait, or there are other files: %v", files)
	}
}

func TestAnotherVolumeUnderTheSameNumberIsNotTouched(t *testing.T) {
	b := newBed(t, reserving)
	b.Target.NamespaceID, b.Overwrite = 1, true
	b.Progress = progressFunc(func(text string) {
		if strings.Contains(text, "Verifying 1") {
			b.Do(func(s *faketarget.Subsystem) {
				b.volume = s.AddNamespace(faketarget.Namespace{Size: volumeSize, UUID: [16]byte{2}, Reservations: true})
			})
		}
	})
	if _, err := b.run(); err == nil || !isBlank(b.contents()) {
		t.Errorf("got %v", err)
	}
}

func TestVolumesThatDoNotSuit(t *testing.T) {
	b := newBed(t, faketarget.Namespace{ReadOnly: true, Reservations: true})
	r, err := b.run()
	if must(t, err); !strings.Contains(r.String(), "only zeroes") {
		t.Errorf("got:\n%v", r)
	}
	b.Overwrite = true
	r, err = b.run()
	wantError(t, r, err, "leave out --overwrite")
	b.Do(func(*faketarget.Subsystem) { b.volume.Resize(units.MiB) })
	r, err = b.run()
	wantError(t, r, err, "at least 2 MiB")
	b.listener.Down()
	r, err = b.run()
	wantError(t, r, err, "")
}

func TestKeysAreKeptOut(t *testing.T) {
	raw := make([]byte, 32)
	_, _ = rand.NewChaCha8([32]byte{3}).Read(raw)
	secret := base64.StdEncoding.EncodeToString(binary.LittleEndian.AppendUint32(raw, crc32.ChecksumIEEE(raw)))
	const another = "c29tZWJvZHkgZWxzZSdz+/c2VjcmV0"

	b := newBed(t, reserving)
	b.NVMe.HostSecret = "DHHC-1:00:" + secret[:20] + "\n" + secret[20:] + ":\n"
	b.Do(func(s *faketarget.Subsystem) { s.Model = secret[3:40] })
	name := b.Target.Subsystem
	for _, b.Target.Subsystem = range []string{name, name + "?key=" + secret, name + "?key=dhhc-1:01:" + another + ":", "NVMeTLSkey-1:01:" + another} {
		var all bytes.Buffer
		b.Progress = &all
		r, err := b.run()
		if (err == nil) != (b.Target.Subsystem == name) {
			t.Fatalf("%s: %v", b.Target, err)
		} else if err != nil {
			all.WriteString(err.Error())
		}
		must(t, json.NewEncoder(&all).Encode(r))
		all.WriteString(r.String())
		for _, key := range []string{secret, another, url.PathEscape(secret), url.PathEscape(another)} {
			for at := 0; at+leastFragment <= len(key); at++ {
				if strings.Contains(all.String(), key[at:][:leastFragment]) {
					t.Fatalf("%q is in:\n%s", key[at:][:leastFragment], &all)
				}
			}
		}
		if !strings.Contains(all.String(), redacted) {
			t.Errorf("nothing was redacted in:\n%s", &all)
		}
	}
}
