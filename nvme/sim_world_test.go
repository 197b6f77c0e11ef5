package nvme

import (
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"iter"
	"maps"
	"math/rand/v2"
	"time"
)

// world is a clock and a scheduler. One coroutine runs at a time, in an order that
// follows from the seed alone.
type world struct {
	*rand.Rand
	now    instant
	events eventHeap
	serial int
	files  map[string][]byte
	full   bool // the file system is
	locks  map[string]*simLock
	links  []*link
	// stalledUntil is when the target's disk moves again.
	stalledUntil instant
	backlog      time.Duration // that it then needs for what it holds

	failure error
	verbose bool
	history uint64 // a hash of all that was traced
}

type event struct {
	at     instant
	serial int
	run    func()
}

func (e event) before(other event) bool {
	return e.at < other.at || e.at == other.at && e.serial < other.serial
}

// eventHeap does without container/heap, which would allocate twice for each event.
type eventHeap []event

func (h *eventHeap) push(e event) {
	all := append(*h, e)
	i := len(all) - 1
	for ; i > 0 && e.before(all[(i-1)/2]); i = (i - 1) / 2 {
		all[i] = all[(i-1)/2]
	}
	all[i], *h = e, all
}

func (h *eventHeap) pop() event {
	all, n := *h, len(*h)-1
	first, last, i := all[0], all[n], 0
	for child := 1; child < n; i, child = child, 2*child+1 {
		if child+1 < n && all[child+1].before(all[child]) {
			child++
		}
		if !all[child].before(last) {
			break
		}
		all[i] = all[child]
	}
	all[i], *h = last, all[:n]
	return first
}

func newWorld(seed uint64) *world {
	return &world{Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Hour, files: map[string][]byte{}, locks: map[string]*simLock{}}
}

func (w *world) after(d time.Duration, run func()) {
	w.serial++
	w.events.push(event{w.now + d, w.serial, run})
}

// upTo favours short times, so that races get their chance beside long waits.
func (w *world) upTo(d time.Duration) time.Duration {
	return time.Duration(w.Int64N(int64(d>>w.IntN(8)) + 1))
}

func (w *world) oneIn(n int) bool { return w.IntN(n) == 0 }

// runUntil tells whether done came true within the limit.
func (w *world) runUntil(limit time.Duration, done func() bool) bool {
	end := w.now + limit
	for steps := 0; w.failure == nil && !done(); steps++ {
		if steps > 2_000_000 {
			w.fail("something spins")
		}
		if len(w.events) == 0 || w.events[0].at > end {
			w.now = end
			return false
		}
		e := w.events.pop()
		w.now = e.at
		e.run()
	}
	return w.failure == nil
}

func (w *world) fail(format string, args ...any) {
	if w.failure == nil {
		w.failure = fmt.Errorf("at %v: %s", w.now-time.Hour, fmt.Sprintf(format, args...))
	}
}

func (w *world) trace(what string, details ...any) {
	hash := fnv.New64()
	hash.Write([]byte(what))
	w.history = w.history*31 + hash.Sum64() + uint64(w.now)
	if w.verbose {
		fmt.Println(w.now-time.Hour, what, fmt.Sprintf("%+v", details))
	}
}

// process is a system whose goroutines are coroutines of a world.
type process struct {
	*world
	dead    bool
	running *coroutine
	all     []*coroutine
	// dying is called in the middle of a store, to crash there.
	dying func()

	frozenUntil instant
	suspended   time.Duration // for which its clock has stood still
	bootedAt    instant       // of its machine
	vm          *vm           // that it serves
}

type coroutine struct {
	*stack     // nil once it has ended
	naps   int // tells a stale timer from the current one
}

// stack runs one coroutine after another. Growing a new one costs more than most
// coroutines do.
type stack struct {
	next  func() (struct{}, bool)
	yield func(struct{}) bool
	job   func()
}

// idleStacks is shared by all worlds, so tests that have one cannot be parallel.
var idleStacks []*stack

func takeStack() (s *stack) {
	if n := len(idleStacks); n > 0 {
		s, idleStacks = idleStacks[n-1], idleStacks[:n-1]
		return s
	}
	s = new(stack)
	s.next, _ = iter.Pull(func(yield func(struct{}) bool) {
		for s.yield = yield; ; yield(struct{}{}) {
			s.job()
			s.job, idleStacks = nil, append(idleStacks, s)
		}
	})
	return s
}

var errKilled = errors.New("killed")

func (p *process) Now() instant          { return p.now - p.suspended }
func (p *process) Uptime() time.Duration { return p.now - p.bootedAt }
func (p *process) Boot() string          { return fmt.Sprint("boot at ", p.bootedAt) }

func (p *process) Go(f func()) {
	c := &coroutine{stack: takeStack()}
	c.job = func() {
		defer func() {
			c.stack = nil
			if r := recover(); r != nil && r != any(errKilled) {
				panic(r)
			}
		}()
		if !p.dead {
			f()
		}
	}
	p.all = append(p.all, c)
	p.resume(c, p.upTo(100*time.Microsecond))
}

func (p *process) resume(c *coroutine, d time.Duration) {
	nap := c.naps
	p.after(d, func() {
		switch {
		case p.dead || c.naps != nap || c.stack == nil:
		case p.now < p.frozenUntil:
			p.resume(c, p.frozenUntil-p.now+p.upTo(time.Millisecond))
		default:
			c.naps++
			p.running = c
			c.next()
			p.running = nil
		}
	})
}

func (p *process) park() {
	if p.dead || !p.running.yield(struct{}{}) || p.dead {
		panic(errKilled)
	}
}

func (p *process) sleep(d time.Duration) {
	if !p.dead {
		p.resume(p.running, d)
	}
	p.park()
}

// preempt now and then lets the others run, sometimes for long.
func (p *process) preempt() {
	if p.oneIn(8) {
		p.sleep(p.upTo(5 * time.Millisecond))
	}
}

// kill must be called from outside the process.
func (p *process) kill() {
	p.dead = true
	for _, c := range p.all {
		if c.stack != nil {
			c.next()
		}
	}
	maps.DeleteFunc(p.locks, func(_ string, l *simLock) bool { return l.process == p })
}

func (p *process) Load(path string) ([]byte, error) {
	if data, ok := p.files[path]; ok {
		return data, nil
	}
	return nil, fs.ErrNotExist
}

func (p *process) Store(path string, data []byte) error {
	if p.full {
		return errors.New("no space left")
	}
	if p.dying == nil || p.oneIn(2) {
		p.files[path] = data
	}
	if p.dying != nil {
		p.dead = true
		p.after(0, p.dying)
		panic(errKilled)
	}
	return nil
}

func (*process) CheckLockDir(string) error { return nil }

func (p *process) OpenLock(path string) (lockFile, error) {
	if p.files[path] == nil {
		p.files[path] = make([]byte, 2*noteBytes)
	}
	return &simLock{p, path, p.files[path]}, nil
}

type simLock struct {
	process *process
	path    string
	data    []byte
}

func (l *simLock) ReadAt(p []byte, at int64) (int, error)  { return copy(p, l.data[at:]), nil }
func (l *simLock) WriteAt(p []byte, at int64) (int, error) { return copy(l.data[at:], p), nil }
func (l *simLock) Deleted() bool                           { return !sameArray(l.data, l.process.files[l.path]) }

func (l *simLock) TryLock() (bool, error) {
	if holder := l.process.locks[l.path]; holder == nil || holder.Deleted() {
		l.process.locks[l.path] = l
	}
	return l.process.locks[l.path] == l, nil
}

func (l *simLock) Unlock() {
	if l.process.locks[l.path] == l {
		delete(l.process.locks, l.path)
	}
}

func (l *simLock) Close() error {
	l.Unlock()
	return nil
}

func (p *process) NewSleeper() (sleeper, error) { return &simSleeper{process: p}, nil }

type simSleeper struct {
	process *process
	asleep  *coroutine
	woken   bool
}

func (*simSleeper) Watch(int, bool) error { return nil }
func (*simSleeper) Unwatch(int)           {}
func (*simSleeper) Close() error          { return nil }

func (s *simSleeper) Wake() {
	if s.asleep != nil && !s.woken {
		s.process.resume(s.asleep, s.process.upTo(200*time.Microsecond))
	}
	s.woken = true
}

func (s *simSleeper) Sleep(limit time.Duration) {
	p := s.process
	if s.woken {
		limit = 0
	}
	if s.asleep = p.running; limit < 24*time.Hour {
		p.resume(s.asleep, max(limit, time.Microsecond))
	}
	p.park()
	s.asleep, s.woken = nil, false
}
