package job

import (
	"bytes"
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/mark"
)

var (
	simSeed  = flag.Uint64("seed", 0, "run only this seed of the simulation")
	simSeeds = flag.Uint64("seeds", 40, "how many seeds of the simulation to run")
)

// TestSimulation runs the real disk, layers and jobs on a fake clock and fake volumes, through
// faults and stalls on either side, pauses, cancellations, power losses, and a crash before
// or after each stored step. The guest must see no error and no wrong byte, a backup that
// ends well must be its instant, and exactly one volume must be the disk, and whole.
//
// A seed fixes the faults, and not the order of goroutines that are due at the same moment.
func TestSimulation(t *testing.T) {
	first, last := cmp.Or(*simSeed, 1), cmp.Or(*simSeed, *simSeeds)
	if *simSeed == 0 && os.Getenv("VBR_SOAK") != "" {
		last = max(last, 2000)
	}
	totals := map[string]int{}
	for seed := first; seed <= last && !t.Failed(); seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { newWorld(t, seed, totals).live() })
		})
	}
	t.Log(totals)
	for _, what := range []string{"move done", "move failed", "backup done", "backup failed", "incrementals", "crashes", "resolved: true", "resolved: false"} {
		if last-first >= 39 && totals[what] == 0 && !t.Failed() {
			t.Errorf("the seeds no longer reach any %q", what)
		}
	}
}

// world is all that outlives a process.
type world struct {
	t       *testing.T
	pending sync.WaitGroup

	mu sync.Mutex
	*rand.Rand
	guest
	totals   map[string]int
	volumes  [2]*volume
	journal  journal
	folder   string // of the checkpoints
	crashIn  int    // steps; 0 for never
	actBegan time.Time

	restored   []byte // from the backups that have ended well
	checkpoint string // of the last
}

func newWorld(t *testing.T, seed uint64, totals map[string]int) *world {
	w := &world{t: t, Rand: rand.New(rand.NewPCG(seed, 0)), totals: totals, folder: t.TempDir() + "/0"}
	w.volumes = [2]*volume{newVolume("a", simSize), newVolume("b", simSize)}
	w.model, w.pause = make([]byte, simSize), []time.Duration{time.Millisecond, 50 * time.Millisecond}[w.IntN(2)]
	return w
}

func (w *world) oneIn(n int) bool { return w.IntN(n) == 0 }
func (w *world) upTo(d time.Duration) time.Duration {
	return 1 + time.Duration(w.Int64N(int64(d>>w.IntN(4))))
}
func (w *world) count(what string) { w.totals[what]++ }

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *world) later(d time.Duration, f func()) {
	w.pending.Go(func() {
		time.Sleep(d)
		w.locked(f)
	})
}

func (w *world) live() {
	for acts := 0; acts < 8 && !w.t.Failed(); {
		p := w.boot()
		for ; acts < 8 && p.ctx.Err() == nil; acts++ {
			p.act()
		}
		p.shutDown()
	}
	w.boot().shutDown()
	w.pending.Wait()
	w.checkSides()
}

// checkSides is what a host would find that has neither the journal nor the volumes' caches.
func (w *world) checkSides() {
	w.mu.Lock()
	defer w.mu.Unlock()
	served := w.volumes[w.journal.disk]
	want := slices.Clone(w.model)
	for _, op := range w.open {
		copy(want[op.Offset:][:op.Length], served.durable[op.Offset:])
	}
	if !bytes.Equal(served.durable, want) {
		w.t.Errorf("%s is the disk, and is not whole; it has the mark %q", served.name, string(served.markIn(served.durable)))
	}
}

// process is one sidecar.
type process struct {
	*world
	run    uint64
	dead   bool // guarded by the world's lock
	ctx    context.Context
	end    context.CancelFunc
	disk   *disk.Disk
	runner *Runner

	stopWorkers func()
}

// step is a place where the process may crash, if it counts. It tells whether it is still alive.
func (p *process) step(counts bool) (alive bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if counts && p.crashIn > 0 && !p.dead {
		if p.crashIn--; p.crashIn == 0 {
			p.crash()
		}
	}
	return !p.dead
}

// crash leaves the next process the checkpoints as they are now. It needs the world's lock.
func (p *process) crash() {
	if p.dead {
		return
	}
	p.dead = true
	p.count("crashes")
	old := p.folder
	p.folder += "0"
	if os.Mkdir(p.folder, 0o700) == nil {
		_ = os.CopyFS(p.folder, os.DirFS(old))
	}
	for _, v := range p.volumes {
		if p.oneIn(2) {
			copy(v.data, v.durable)
		}
	}
	p.end()
}

func (w *world) newProcess() *process {
	p := &process{world: w}
	p.ctx, p.end = context.WithCancel(context.Background())
	w.locked(func() {
		p.run, w.actBegan = w.Uint64()|1, time.Now()
		for _, v := range w.volumes {
			v.failing, v.stalledUntil = false, time.Time{}
		}
	})
	return p
}

// resolve may crash too.
func (w *world) resolve() {
	p := w.newProcess()
	defer p.end()
	w.locked(func() { w.crashIn = w.IntN(16) })
	source := w.volumes[w.journal.disk]
	moved, err := Resolve(p.ctx, &device{p, source, true}, *w.journal.open)
	if err != nil {
		return
	}
	w.locked(func() { w.count(fmt.Sprint("resolved: ", moved)) })
	if m := (mover{p, 1 - w.journal.disk}); moved {
		_ = m.Commit()
		w.wantMarked(source)
	} else {
		_ = m.Abandon()
	}
}

func (w *world) wantMarked(v *volume) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if v.markIn(v.durable) != mark.Moved {
		w.t.Errorf("the disk has left %s, and another host could serve that", v.name)
	}
}

func (w *world) boot() *process {
	for w.journal.open != nil {
		w.resolve()
	}
	w.locked(func() { w.crashIn = 0 })
	w.checkSides()
	p := w.newProcess()
	p.disk = disk.New(&device{p, w.volumes[w.journal.disk], false})
	p.runner, _ = NewRunner(p.disk, p, w.folder, zap.NewNop())
	p.disk.Attach(block.Client{Resumed: w.areaRun != 0, Run: w.areaRun})
	w.areaRun = p.disk.Run()
	p.startRings()
	return p
}

func (p *process) startRings() {
	var workers sync.WaitGroup
	stop := make(chan struct{})
	p.stopWorkers = sync.OnceFunc(func() {
		close(stop)
		workers.Wait()
	})
	if err := p.disk.Start(); err != nil {
		if p.step(false) {
			p.t.Errorf("the disk does not start: %v", err)
		}
		return
	}
	for worker := range 2 {
		workers.Go(func() { p.work(worker, stop) })
	}
}

func (p *process) shutDown() {
	p.locked(func() { p.crashIn = 0 })
	p.end()
	p.runner.Interrupt()
	p.stopWorkers()
	p.disk.Detach(true)
	p.disk.Stop()
	p.runner.Close()
	_ = p.disk.Close()
}

func (p *process) OpenReader(context.Context) (block.Device, func(), error) {
	return &device{process: p, volume: p.disk.Storage().(*device).volume}, func() {}, nil
}

func (*process) CheckFree(context.Context) error { return nil }
func (*process) Migrating() bool                 { return false }

// act runs one job, with one kind of trouble or none.
func (p *process) act() {
	var moves, calm bool
	var trouble sync.WaitGroup
	j := New(control.Job{}, func(control.Job) {})
	p.locked(func() {
		moves, p.actBegan, p.crashIn = p.oneIn(2), time.Now(), 0
		side, delay := p.volumes[p.IntN(2)], p.upTo(30*time.Millisecond)
		after := func(f func()) { trouble.Go(func() { time.Sleep(delay); f() }) }
		switch p.IntN(10) {
		case 0, 1, 2, 3:
			p.crashIn = 1 + p.IntN(60)
		case 4:
			after(func() { p.locked(p.crash) })
		case 5:
			after(func() { p.locked(func() { side.failing = true }) })
		case 6:
			stall := p.upTo(40 * time.Second)
			after(func() { p.locked(func() { side.stalledUntil = time.Now().Add(stall) }) })
		case 7:
			after([]func(){j.Cancel, func() {
				p.stopWorkers()
				_ = p.disk.Settle(p.ctx)
				p.disk.Stop()
				p.startRings()
			}}[p.IntN(2)])
		default:
			calm = true
		}
	})
	defer context.AfterFunc(p.ctx, p.runner.Interrupt)()
	kind, began := control.KindBackup, false
	if moves {
		kind, began = control.KindMove, p.move(j)
	} else {
		began = p.backUp(j)
	}
	if began {
		<-j.released
		<-j.Ended()
	}
	trouble.Wait()
	status := j.Status()
	p.locked(func() {
		p.count(kind + " " + status.State)
		for _, v := range p.volumes {
			v.failing, v.stalledUntil = false, time.Time{}
		}
	})
	if calm && status.State != control.JobDone && !strings.Contains(status.Error, errFault.Error()) && p.ctx.Err() == nil {
		p.t.Errorf("with no trouble, the %s is %s: %s", kind, status.State, status.Error)
	}
}

func (p *process) move(j *Job) (began bool) {
	from := p.disk.Storage().(*device).volume
	to := 1 - slices.Index(p.volumes[:], from)
	var force bool
	p.locked(func() {
		force = p.volumes[to].markIn(p.volumes[to].data) != "" || !bytes.Equal(p.volumes[to].data, make([]byte, simSize))
	})
	if p.runner.Move(j, mover{p, to}, force) != nil {
		return false
	}
	if <-j.Ended(); j.Status().State == control.JobDone {
		p.wantMarked(from)
	}
	return true
}

// silent is a listener that nobody connects to.
type silent struct {
	net.Listener
	closed context.Context
	close  func()
}

func (l silent) Accept() (net.Conn, error) { <-l.closed.Done(); return nil, net.ErrClosed }
func (l silent) Close() error              { l.close(); return nil }

func (p *process) backUp(j *Job) (began bool) {
	var name string
	p.locked(func() { name = fmt.Sprint("c", p.Uint64()) })
	j.edit(func(s *control.Job) { s.Checkpoint, s.Since = name, p.checkpoint })
	b, err := BeginBackup(p.ctx, j, BackupOptions{Disks: []Member{{Runner: p.runner}}, ScratchDir: p.t.TempDir(), Idle: time.Hour})
	if err != nil {
		if control.CodeOf(err) == control.CodeNoCheckpoint && p.step(false) {
			p.t.Errorf("the checkpoint is lost: %v", err)
		}
		j.end(err)
		return false
	}
	// No time has passed since the instant, and every write takes some.
	var instant []byte
	p.locked(func() { instant = slices.Clone(p.disk.Storage().(*device).volume.data) })
	image := append(slices.Clone(p.restored), make([]byte, simSize-len(p.restored))...)
	client := b.start(func() error { return p.copyChanges(b.exports[0], image, instant) })
	var l silent
	l.closed, l.close = context.WithCancel(context.Background())
	go b.Serve(l, nil)
	if <-client != nil {
		return true
	}
	b.Finish()
	<-j.Ended()
	if j.Status().State != control.JobDone || !p.step(true) {
		return true
	}
	if !bytes.Equal(image, instant) {
		p.t.Errorf("the backup since %q does not restore its instant", p.checkpoint)
	}
	if p.checkpoint != "" {
		p.locked(func() { p.count("incrementals") })
		_ = p.runner.RemoveCheckpoint(p.checkpoint)
	}
	p.restored, p.checkpoint = image, name
	return true
}

// copyChanges is the NBD client. Its reads are not aligned.
func (p *process) copyChanges(e *export, image, instant []byte) error {
	for offset := uint64(0); offset < simSize && p.step(true); {
		run, dirty := min(simSize-offset, 100_000), true
		if changes := e.bitmaps[p.checkpoint]; changes != nil {
			run, dirty = changes.Run(offset, run)
		}
		if dirty {
			data, release, err := e.Read(context.Background(), offset, int(run))
			if err != nil {
				return err
			}
			if copy(image[offset:], data); !bytes.Equal(data, instant[offset:][:run]) && p.step(false) {
				p.t.Errorf("a backup's read at %d is not of its instant", offset)
			}
			release()
		}
		offset += run
	}
	return nil
}
