package poller

import (
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestEachWriteIsNewsOnce(t *testing.T) {
	p, err := New()
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	event, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(event)
	if err := p.Watch(event, false); err != nil {
		t.Fatal(err)
	}
	for name, wait := range map[string]func(time.Duration) []unix.EpollEvent{"Wait": p.Wait, "Nap": p.Nap} {
		_, _ = unix.Write(event, []byte{1, 7: 0})
		if got := wait(time.Hour); len(got) != 1 || int(got[0].Fd) != event {
			t.Errorf("%s after a write: %v", name, got)
		}
		if got := wait(time.Microsecond); len(got) != 0 {
			t.Errorf("%s with the counter unread: %v", name, got)
		}
		if p.Wake(); len(wait(time.Hour)) != 1 {
			t.Errorf("%s missed an earlier Wake", name)
		}
	}
}

func TestANapDoesNotHoldUpTheCollector(t *testing.T) {
	p, err := New()
	if err != nil {
		t.Fatal(err)
	}
	go func() { runtime.GC(); p.Wake() }()
	for len(p.Nap(time.Hour)) == 0 {
	}
	if err := p.Close(); err != nil {
		t.Error(err)
	}
	p.Wake() // harmless
}
