package sidecar

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// statePlaces is a disk's socket, and a --state-dir that does not exist yet.
type statePlaces struct {
	t                         *testing.T
	socket, beside, dir, kept string
}

func newStatePlaces(t *testing.T) statePlaces {
	socket, dir := filepath.Join(t.TempDir(), "vm1.sock"), filepath.Join(t.TempDir(), "records")
	return statePlaces{t, socket, socket + ".state", dir, filepath.Join(dir, "vm1.state")}
}

// claim returns the chosen file, and a function that ends the claim.
func (p statePlaces) claim(stateFile string) (string, func(), error) {
	d := &fabric{stateDir: p.dir, options: nvme.Options{StateFile: stateFile, Logger: zap.NewNop()}}
	err := d.claimState(p.t.Context(), p.socket, 0)
	return d.options.StateFile, func() {
		for _, lock := range d.locks {
			_ = lock.Close()
		}
	}, err
}

// store replaces a file as a sidecar does.
func (p statePlaces) store(path, state string) {
	p.t.Helper()
	if err := replace(path, func(draft string) error { return os.WriteFile(draft, []byte(state), 0o600) }); err != nil {
		p.t.Fatal(err)
	}
}

func (p statePlaces) wantStartWith(state string) {
	p.t.Helper()
	path, release, err := p.claim("")
	defer release()
	if got, _ := os.ReadFile(path); err != nil || path != p.kept || string(got) != state {
		p.t.Fatalf("the sidecar starts with %q in %s (%v), want %q in %s", got, path, err, state, p.kept)
	}
}

func TestStateFollowsUpgradesAndRollbacks(t *testing.T) {
	p := newStatePlaces(t)
	p.store(p.beside, "old build")
	p.wantStartWith("old build")
	p.store(p.kept, "new build")
	p.wantStartWith("new build")

	if got, err := os.ReadFile(p.beside); string(got) != "new build" {
		t.Fatalf("after a rollback the old build reads %q, %v", got, err)
	}
	p.store(p.beside, "old build again")
	p.wantStartWith("old build again")

	// A reboot empties the socket's folder.
	if err := os.Remove(p.beside); err != nil {
		t.Fatal(err)
	}
	p.wantStartWith("old build again")

	p.dir = t.TempDir()
	p.kept = filepath.Join(p.dir, "vm1.state")
	p.wantStartWith("old build again")
}

func TestAnInterruptedMoveOfTheStateLosesNothing(t *testing.T) {
	// A folder with a file in it cannot be removed, so it stops the move at that step.
	for _, step := range []func(statePlaces) string{
		func(p statePlaces) string { return p.kept + ".new" },
		func(p statePlaces) string { return p.beside + ".new" },
	} {
		p := newStatePlaces(t)
		p.store(p.beside, "fences")
		if err := os.MkdirAll(step(p)+"/obstacle", 0o700); err != nil {
			t.Fatal(err)
		}
		_, release, err := p.claim("")
		release()
		if got, _ := os.ReadFile(p.beside); err == nil || string(got) != "fences" {
			t.Errorf("stopped at %s: %v, with %q beside the socket", step(p), err, got)
		}
		if err := os.Remove(step(p) + "/obstacle"); err != nil {
			t.Fatal(err)
		}
		p.wantStartWith("fences")
	}
}

func TestStateDirAndTheDefaultExcludeEachOther(t *testing.T) {
	p := newStatePlaces(t)
	old, err := lockState(t.Context(), p.beside, 0, zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	_, release, err := p.claim("")
	if release(); err == nil || !strings.Contains(err.Error(), "another process") {
		t.Errorf("while the old build runs: %v", err)
	}
	_ = old.Close()
	_, release, err = p.claim("")
	defer release()
	if _, oldErr := lockState(t.Context(), p.beside, 0, zap.NewNop()); err != nil || oldErr == nil {
		t.Errorf("the new build got %v, and the old one after it %v", err, oldErr)
	}
}

func TestStateFileBeatsStateDir(t *testing.T) {
	p, chosen := newStatePlaces(t), filepath.Join(t.TempDir(), "chosen")
	path, release, err := p.claim(chosen)
	defer release()
	if _, missing := os.Stat(p.dir); err != nil || path != chosen || missing == nil {
		t.Errorf("got %s, %v; the folder: %v", path, err, missing)
	}
}

func TestStateDirMayBeTheSocketsFolder(t *testing.T) {
	p := newStatePlaces(t)
	p.dir = filepath.Dir(p.socket)
	p.socket, p.kept = filepath.Join(p.dir, "vm1"), filepath.Join(p.dir, "vm1.state")
	p.store(p.kept, "fences")
	p.wantStartWith("fences")
}
