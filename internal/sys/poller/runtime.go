package poller

import (
	"runtime"
	"sync"
	_ "unsafe" // for go:linkname
)

var busy struct {
	sync.Mutex
	n int
}

// Reserve counts a goroutine that polls or naps, until release is called. Such a
// goroutine keeps its P and must not hold up the rest of the process, so GOMAXPROCS
// is kept two above their number.
func Reserve() (release func()) {
	busy.Lock()
	defer busy.Unlock()
	if busy.n++; runtime.GOMAXPROCS(0) < busy.n+2 {
		runtime.GOMAXPROCS(busy.n + 2)
	}
	return func() {
		busy.Lock()
		defer busy.Unlock()
		busy.n--
	}
}

// Yield tells the Go runtime that a goroutine which polls or naps is not stuck.
// One that goes 10 ms without it is preempted, which takes a signal, wakes other
// threads, and often moves it to a cold CPU. [runtime.Gosched] wakes a thread too.
//
// It is no gain to a goroutine that is locked to its thread. The runtime keeps this
// name for outside use: see go.dev/issue/67401.
//
//go:linkname Yield runtime.goyield
func Yield()
