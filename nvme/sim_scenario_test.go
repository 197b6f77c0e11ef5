package nvme

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

// targetKind is a target, and with it the limits within which the host is safe there.
type targetKind struct {
	name string
	faketarget.Personality
	reservations, persistent bool
	// oneHostID makes it refuse any ID but the machine's.
	oneHostID bool
	limits    *faketarget.Limits // nil for those of nvmet
}

var patientSPDK = func() faketarget.Personality {
	p := faketarget.SPDK
	p.Drain = faketarget.DrainWaits
	return p
}()

var targetKinds = []targetKind{
	// No real target is this good: it never forgets, and drains for as long as that takes.
	{name: "persistent", Personality: patientSPDK, reservations: true, persistent: true},
	// The rest must keep the promise of their keep-alive timeout, unless the whole disk
	// stalls. A reboot that forgets reservations is safe only with no rival about.
	{name: "nvmet", Personality: faketarget.Linux, reservations: true},
	{name: "spdk", Personality: faketarget.SPDK, reservations: true, persistent: true},
	{name: "old-spdk", Personality: faketarget.OldSPDK, reservations: true},
	{name: "one-host-id", Personality: faketarget.Linux, reservations: true, persistent: true, oneHostID: true},
	{name: "strict", Personality: faketarget.Strict, limits: &faketarget.StrictProfile.Limits, reservations: true, persistent: true},
	// Only an orderly migration may change hosts.
	{name: "plain", Personality: faketarget.Linux},
}

// machine is a hypervisor.
type machine struct {
	name     string
	links    []*link
	bootedAt instant
}

// socket is a disk on a machine, which processes serve one after another.
type socket struct {
	name    string
	machine *machine
	vm      *vm
	life    *life
	started bool
}

// scenario is one seed of the simulation: a target, two machines, and the VMs and
// sidecars that come and go on them.
type scenario struct {
	*world
	kind      targetKind
	subsystem *faketarget.Subsystem
	model     *model
	options   Options
	sockets   []*socket

	emulate  bool // 512-byte sectors on larger blocks
	mayFail  bool // requests, as the options or the faults allow
	reboots  bool // of the target
	rivals   bool // VMs that start while another may be running
	refusals int  // commands that were answered with an error

	vms []*vm
	// rebooted has the only record of what its machine was doing when it died.
	rebooted *socket
	faults   int // not healed yet
	over     bool
	totals   map[string]uint64
}

var simVolume = [16]byte{1}

func newScenario(seed uint64, kinds []targetKind, adjust func(*Options)) *scenario {
	w := newWorld(seed)
	s := &scenario{world: w, subsystem: faketarget.New(testNQN), emulate: w.oneIn(4), totals: map[string]uint64{}}
	s.kind = kinds[seed%uint64(len(kinds))]
	if s.kind.limits != nil {
		s.subsystem.Limits = *s.kind.limits
	}
	s.options = Options{
		Subsystem: testNQN, Volume: uuidVolume(simVolume), StateFile: "state", ConnectLater: true,
		Queues: 2, QueueSize: 2 + w.IntN(8), KeepAlive: 2 * time.Second, IOTimeout: 3 * time.Second,
		RoundRobin: w.oneIn(2), Writeback: w.oneIn(4),
	}
	if s.mayFail = w.oneIn(4); s.mayFail {
		s.options.FailTimeout = 1 + w.upTo(2*time.Second)
	}
	if s.subsystem.Personality = s.kind.Personality; !s.kind.IgnoresFUA && w.oneIn(3) {
		s.subsystem.IgnoresFUA, s.options.FUA = true, FUAFlush
	}
	s.subsystem.ReusesIDs = w.oneIn(2)
	if s.kind.oneHostID {
		s.options.HostID = "of the machine"
	}
	s.reboots, s.rivals = !s.options.Writeback, true
	if s.kind.reservations && !s.kind.persistent {
		s.rivals = !s.reboots || w.oneIn(2)
		s.reboots = !s.rivals
	}
	adjust(&s.options)

	like := faketarget.Namespace{Size: 16 * sectorBytes, UUID: simVolume, Reservations: s.kind.reservations, PTPL: s.kind.persistent}
	if s.emulate {
		like.BlockSize, like.Size = 2048, 32*sectorBytes
	}
	s.subsystem.IOCCSZ = uint32(4 + 64*w.IntN(2))
	s.model = newModel(w, s.subsystem.AddNamespace(like))
	for _, name := range []string{"a", "b"} {
		m := s.newMachine(name)
		s.sockets = append(s.sockets, &socket{name: name + "1", machine: m}, &socket{name: name + "2", machine: m})
	}
	return s
}

func (s *scenario) newMachine(name string) *machine {
	m := &machine{name: name}
	for i := range 1 + s.IntN(3) {
		l := newLink(s.world, s.subsystem, fmt.Sprint(name, "-port", i), []string{"rdma", "tcp"}[s.IntN(2)])
		l.limits.Descriptors, l.limits.CopyBelow = 1+s.IntN(2), 1024*s.IntN(2)
		if s.kind.Personality == patientSPDK {
			l.ghostTime = 2 * time.Minute
		}
		l.fewerQueues = func(p *process) bool { return p.vm != nil && s.options.QueueSize > 2 && s.oneIn(3) }
		l.changed = func(by *vm) {
			if decoy := s.subsystem.Namespace(3 - s.model.ns.ID); decoy != nil && slices.Max(decoy.Read(0, int(decoy.Size))) != 0 {
				s.fail("%s wrote to another volume", by.name)
			}
			s.model.noteWriter(by)
			s.model.inspect()
		}
		m.links = append(m.links, l)
	}
	return m
}

func (s *scenario) optionsOf(at *socket) Options {
	o := s.options
	o.HostNQN, o.LockDir, o.Name = testHost+at.machine.name, at.machine.name, at.name
	if o.StateFile != "" {
		o.StateFile = at.name + ".state"
	}
	if o.HostID != "" {
		o.HostID = uuid.NewSHA1(uuid.NameSpaceOID, []byte(at.machine.name)).String()
	}
	if s.verbose {
		encoder := zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "m", NameKey: "n", EncodeDuration: zapcore.StringDurationEncoder})
		o.Logger = zap.New(zapcore.NewCore(encoder, zapcore.AddSync(traceWriter{s.world}), zap.DebugLevel)).Named(at.name)
	}
	return o
}

type traceWriter struct{ *world }

func (w traceWriter) Write(line []byte) (int, error) {
	fmt.Print(w.now-time.Hour, " log ", string(line))
	return len(line), nil
}

// later runs f after up to so long, and keeps the scenario from ending before that.
func (s *scenario) later(d time.Duration, f func()) {
	s.faults++
	s.after(s.upTo(d), func() {
		f()
		s.faults--
	})
}

func (s *scenario) startProcess(at *socket) {
	l := &life{scenario: s, socket: at, process: &process{world: s.world, bootedAt: at.machine.bootedAt}}
	l.sleeper, _ = l.process.NewSleeper()
	at.life, at.started = l, true
	l.process.Go(func() {
		if l.run(); l.exited && !s.over {
			s.after(0, func() { s.endProcess(l) })
		}
	})
}

// endProcess is kill -9, or what is left to do after an exit.
func (s *scenario) endProcess(l *life) {
	at := l.socket
	if at.life != l {
		return
	}
	s.trace("process ends", at.name, "exited", l.exited)
	s.bury(l)
	if v := at.vm; v != nil && v.stopped != nil {
		v.paused, v.stopped = false, nil // the operator cancels a migration that has lost its sidecar
	}
	if v := at.vm; v != nil && s.oneIn(4) { // a front end with no inflight area
		s.abandonRequests(v)
		v.areaRun, v.token = 0, 0
	}
	s.later([]time.Duration{time.Second, time.Second, time.Minute}[s.IntN(3)], func() { s.startProcess(at) })
}

func (s *scenario) bury(l *life) {
	l.socket.life = nil
	l.process.kill()
	for _, c := range s.connsOf(l.process) {
		c.hangUp()
	}
	if l.host != nil {
		c := l.host.counters()
		s.totals["fences"] += c.FencesRaised
		s.totals["writes held"] += c.FenceWaits
		s.totals["timeouts"] += c.Timeouts
		s.totals["stalls"] += c.Stalls
	}
}

func (s *scenario) abandonRequests(v *vm) {
	for ring, ops := range v.rings {
		for _, op := range ops {
			s.model.finish(op, false)
		}
		v.rings[ring] = nil
	}
}

func (s *scenario) startVM(at *socket) *vm {
	v := &vm{name: fmt.Sprint("vm", len(s.vms)), rings: make([][]*operation, 2), budget: 40}
	if s.emulate {
		v.rings = v.rings[:1]
	}
	for _, other := range s.vms {
		other.rivalled, v.rivalled = true, v.rivalled || !other.dead
	}
	s.trace("VM starts", v.name, at.name)
	if at.vm, s.vms = v, append(s.vms, v); !at.started {
		s.startProcess(at)
	}
	at.wake()
	return v
}

func (s *scenario) killVM(at *socket) {
	if v := at.vm; v != nil {
		s.trace("VM ends", v.name)
		s.abandonRequests(v)
		v.dead, v.stopped, at.vm = true, nil, nil
		at.wake()
	}
}

func (at *socket) wake() {
	if at.life != nil {
		at.life.wake()
	}
}

// anySocket returns nil if none suits.
func (s *scenario) anySocket(suits func(*socket) bool) *socket {
	fit := slices.DeleteFunc(slices.Clone(s.sockets), func(at *socket) bool { return !suits(at) })
	if len(fit) == 0 {
		return nil
	}
	return fit[s.IntN(len(fit))]
}

func (s *scenario) run() error {
	s.startVM(s.sockets[0])
	span := []time.Duration{4 * time.Second, 4 * time.Second, 40 * time.Second}[s.IntN(3)]
	for range 2 + s.IntN(10) {
		s.faults++
		s.after(time.Duration(s.Int64N(int64(span))), func() {
			s.fault()
			s.faults--
		})
	}
	if s.runUntil(time.Hour, func() bool { return s.faults == 0 }) {
		s.runUntil(s.upTo(time.Minute), func() bool { return false })
		s.finish()
	} else {
		s.fail("the faults never ended")
	}
	for _, at := range s.sockets {
		if at.life != nil {
			s.bury(at.life)
		}
	}
	s.runUntil(5*time.Minute, func() bool { return false }) // for the last ghosts
	for _, v := range s.vms {
		if v.displaced {
			s.totals["VMs displaced"]++
		}
	}
	return s.failure
}

// finish leaves one VM, which must get all its work done, and ends every process.
func (s *scenario) finish() {
	settled := func() bool {
		return s.faults == 0 && !slices.ContainsFunc(s.sockets, func(at *socket) bool {
			return at.started && (at.life == nil || at.life.exiting || at.life.process.dead) || at.vm != nil && at.vm.stopped != nil
		})
	}
	for _, at := range s.sockets {
		if at.life != nil {
			at.life.process.dying = nil
		}
	}
	if !s.runUntil(time.Hour, settled) {
		s.fail("a stop or an exit never ended")
		return
	}
	last := s.anySocket(func(at *socket) bool { return at.vm != nil })
	if last == nil {
		s.fail("no VM is left")
		return
	}
	for _, at := range s.sockets {
		if at != last {
			s.killVM(at)
		}
	}
	v := last.vm
	v.budget += 5
	last.wake()
	lost := func() bool { return last.life.host != nil && last.life.host.own.claim.State == claimLost }
	if s.runUntil(20*time.Minute, func() bool { return v.idle() || lost() }); lost() {
		s.takeBack(last)
		v = last.vm
	}
	if !s.runUntil(5*time.Minute, v.idle) {
		s.fail("requests never completed")
	}
	s.over = true
	for _, at := range s.sockets {
		if l := at.life; l != nil {
			l.exiting = true
			if l.wake(); !s.runUntil(5*time.Minute, func() bool { return l.exited }) || len(s.connsOf(l.process)) > 0 {
				s.fail("the host never closed, or a queue outlived it")
			}
		}
	}
}

// takeBack plays the operator of a VM that has lost the volume. It may go on only if
// nothing else has written.
func (s *scenario) takeBack(at *socket) {
	if s.totals["VMs lost"]++; !at.vm.rivalled {
		s.fail("%s lost the volume, with no rival", at.vm.name)
	}
	if s.runUntil(3*time.Minute, func() bool { return false }); s.model.writer != at.vm {
		s.killVM(at)
		s.startVM(at)
		return
	}
	s.trace("volume take")
	p := &process{world: s.world}
	p.Go(func() {
		if _, err := administer(context.Background(), p, simDialer{at.machine.links[0], p}, s.optionsOf(at), (*volumeAdmin).take); err != nil {
			s.fail("volume take: %v", err)
		}
	})
}
