package nvme

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/poller"
)

// instant is a time on this process's clock, which stands still in a suspend.
type instant = time.Duration

const never instant = block.Forever

// after adds without overflowing.
func after(t instant, d time.Duration) instant { return t + min(d, never-t) }

// when is the time for a wait that ends on a condition.
func when(ready bool) instant {
	if ready {
		return 0
	}
	return never
}

// system is all that the host needs of the world, besides its transports. Tests
// replace it to simulate time, so the host blocks only in a sleeper or in Dial,
// and never with a lock held.
type system interface {
	Now() instant
	// Uptime goes on in a suspend, and means the same to the next process.
	Uptime() time.Duration
	Go(func())
	NewSleeper() (sleeper, error)
	// Boot differs after each reboot.
	Boot() string
	// Load returns fs.ErrNotExist for a missing file. Store replaces one whole.
	Load(path string) ([]byte, error)
	Store(path string, data []byte) error
	// CheckLockDir and OpenLock create what is missing.
	CheckLockDir(dir string) error
	OpenLock(path string) (lockFile, error)
}

// sleeper is where a control loop waits.
type sleeper interface {
	block.Waiter
	Sleep(limit time.Duration)
	Close() error
}

type realSystem struct {
	files
	started time.Time
	uptime  instant
}

func newRealSystem() *realSystem {
	s := &realSystem{started: time.Now()}
	s.uptime = s.Uptime()
	return s
}

func (*realSystem) Uptime() time.Duration {
	var uptime unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime)
	return time.Duration(uptime.Nano())
}

// Now avoids the system call that reading CLOCK_BOOTTIME would be.
func (s *realSystem) Now() instant { return s.uptime + time.Since(s.started) }

func (*realSystem) Go(f func()) { go f() }

func (*realSystem) Boot() string {
	id, _ := readName(os.DirFS("/"), "proc/sys/kernel/random/boot_id")
	return id
}

func (*realSystem) NewSleeper() (sleeper, error) {
	p, err := poller.New()
	return epollSleeper{p}, err
}

type epollSleeper struct{ *poller.Poller }

func (s epollSleeper) Sleep(limit time.Duration) { s.Wait(limit) }
