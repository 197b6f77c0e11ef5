package block

import (
	"math"
	"time"
)

// Wait is something that holds a request back before it reaches storage.
type Wait uint8

// The waits.
const (
	WaitLimit  Wait = iota // a limit on the disk's rate
	WaitFence              // an older write to its blocks, which may still land
	WaitCredit             // room in storage's queue
	WaitPath               // a way to storage, or the right to use it
	waitKinds
)

// Waits is how long a request has been held back by each [Wait], in milliseconds.
type Waits [waitKinds]uint32

// Add rounds to the nearest millisecond.
func (w *Waits) Add(kind Wait, d time.Duration) {
	ms := max(d+time.Millisecond/2, 0).Milliseconds()
	w[kind] = uint32(min(int64(w[kind])+ms, math.MaxUint32))
}

// Of is the time of one kind.
func (w *Waits) Of(kind Wait) time.Duration { return time.Duration(w[kind]) * time.Millisecond }
