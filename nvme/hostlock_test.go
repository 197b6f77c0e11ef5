package nvme

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
)

func TestADeletedLockFileIsTakenAgain(t *testing.T) {
	b := lockOnly(t)
	first := b.boot("a")
	delete(b.files, first.host.lockPath())
	b.pass(challengePeriod)
	second := b.boot("a2")
	second.waits(second.send(write(0)), time.Minute)
}

func TestLockFiles(t *testing.T) {
	sys, dir := newRealSystem(), filepath.Join(t.TempDir(), "new")
	path := filepath.Join(dir, "lock")
	var first, second hostLock
	defer first.close()
	defer second.close()
	note := lockNote{Process: 7, PID: 8, Name: "vm\n1.sock", Running: true}
	if err := sys.CheckLockDir(dir); err != nil {
		t.Fatal(err)
	}
	if held, err := first.take(sys, path); !held || err != nil || first.write(writerNote, note) != nil {
		t.Fatal(held, err)
	}
	if held, err := second.take(sys, path); held || err != nil || second.read(writerNote) != note || second.read(waiterNote) != (lockNote{}) {
		t.Errorf("held %v, %v; read %+v", held, err, second.read(writerNote))
	}
	first.release()
	if held, _ := second.take(sys, path); !held {
		t.Error("the lock was not released")
	}
	if info, _ := os.Stat(path); info.Mode().Perm() != 0o666 {
		t.Errorf("other users cannot share a file with mode %v", info.Mode())
	}
	for name, link := range map[string]func(string, string) error{"soft": os.Symlink, "hard": os.Link} {
		if err := link(path, path+name); err != nil {
			t.Fatal(err)
		}
		_, err := new(hostLock).take(sys, path+name)
		wantError(t, err, "--lock-dir")
	}
	wantError(t, sys.CheckLockDir(path), "not a directory")
}

// missingFolder is a system whose lock folder can be removed.
type missingFolder struct {
	*process
	missing *bool
}

func (m missingFolder) OpenLock(path string) (lockFile, error) {
	if *m.missing {
		return nil, fs.ErrNotExist
	}
	return m.process.OpenLock(path)
}

func TestAnOwnerOutlivesItsLockFolder(t *testing.T) {
	begin := func(t *testing.T) (*bed, *node) {
		b, missing := reservable(t), false
		n := b.boot("a")
		n.host.sys = missingFolder{n.process, &missing}
		n.writes('a')
		missing = true
		delete(b.files, n.host.lockPath())
		b.pass(5 * time.Second)
		n.writes('a')
		return b, n
	}
	t.Run("reconnect", func(t *testing.T) {
		_, n := begin(t)
		n.links[0].cut()
		n.pass(time.Second)
		n.completes(n.send(filled(0, 'a')), 5*time.Minute)
	})
	t.Run("challenge", func(t *testing.T) {
		b, _ := begin(t)
		rival := b.boot("b")
		rival.waits(rival.send(filled(0, 'b')), 5*time.Minute)
	})
}

func TestARemovedLockFolderIsMadeAgain(t *testing.T) {
	sys, dir := newRealSystem(), filepath.Join(t.TempDir(), "locks")
	var owner, rival hostLock
	defer owner.close()
	defer rival.close()
	for range 2 {
		if err := os.RemoveAll(dir); err != nil {
			t.Fatal(err)
		}
		if held, err := owner.take(sys, dir+"/lock"); !held || err != nil {
			t.Fatal(held, err)
		}
	}
	if held, err := rival.take(sys, dir+"/lock"); held || err != nil {
		t.Error(held, err)
	}
}

func TestAMigrationWithinAHostSurvivesASlowTarget(t *testing.T) {
	for name, slow := range map[string]func(*bed, *node) (mend func()){
		"a drain is under way": func(b *bed, n *node) func() {
			land := n.strand(filled(4096, 'a'))
			n.links[0].cut()
			b.pass(time.Second)
			n.cancel = true
			n.waiter.Wake()
			return land
		},
		"a report is slow": func(b *bed, n *node) func() {
			n.links[0].hanging = true
			b.pass(challengePeriod + 100*time.Millisecond)
			return func() { n.links[0].hanging = false }
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := newVolume(t, patientSPDK, faketarget.Namespace{Reservations: true})
			source := b.boot("a")
			source.writes('a')
			mend := slow(b, source)
			source.pause()
			arrived := b.node("a2", 1).start(block.Client{Migrated: true})
			req := arrived.send(filled(0, 'b'))
			b.pass(time.Second)
			mend()
			source.leave()
			arrived.completes(req, 5*time.Minute)
		})
	}
}
