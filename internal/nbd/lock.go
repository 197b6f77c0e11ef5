package nbd

// mutex is for locks that are held while waiting for the client. It serves waiters in
// order, and unlike sync.Mutex it lets the clock of testing/synctest advance.
type mutex chan struct{}

func newMutex() mutex   { return make(mutex, 1) }
func (m mutex) Lock()   { m <- struct{}{} }
func (m mutex) Unlock() { <-m }

// semaphore is a weighted semaphore of the same kind.
type semaphore struct {
	acquiring mutex // or two callers could each get half of what they need
	taken     chan struct{}
}

func newSemaphore(size int) semaphore { return semaphore{newMutex(), make(chan struct{}, size)} }

func (s semaphore) acquire(n int) {
	s.acquiring.Lock()
	defer s.acquiring.Unlock()
	for range n {
		s.taken <- struct{}{}
	}
}

func (s semaphore) release(n int) {
	for range n {
		<-s.taken
	}
}
