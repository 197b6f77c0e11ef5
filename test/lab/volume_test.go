//go:build e2e

package lab

import (
	"bytes"
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestMain(m *testing.M) {
	// The parallel tests mostly wait, so more of them fit than the lab has CPUs.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

const volumeSize = 4 << 20

// server is a target that can reboot.
type server interface {
	Destroy()
	Rebuild()
}

// volume is a namespace of either target, reached over RDMA.
type volume struct {
	*rig.Store
	server
	url  string
	spdk bool

	t *testing.T
}

// onEachTarget runs a test on nvmet and on SPDK, in parallel with others.
func onEachTarget(t *testing.T, o rig.NamespaceOptions, test func(*testing.T, volume)) {
	t.Parallel()
	o.Size = volumeSize
	t.Run("nvmet", func(t *testing.T) {
		target := rig.NewTarget(t, o)
		test(t, volume{Store: target.Namespace.Store, server: target, url: target.Port.URLByID(target.Namespace), t: t})
	})
	t.Run("SPDK", func(t *testing.T) {
		target := rig.StartSPDK(t, rig.SPDKOptions{Size: o.Size, Stallable: o.Stallable})
		test(t, volume{Store: target.Store, server: target, url: target.URL(rig.RDMA) + "/uuid." + target.UUID, spdk: true, t: t})
	})
}

// hostNQN names the host that a sidecar runs on.
func hostNQN(s *rig.Sidecar) string { return "nqn.2026-01.test.lab:" + filepath.Base(s.LockDir) }

// newHost describes a sidecar for the volume, on a host of its own.
func (v volume) newHost(args ...string) *rig.Sidecar {
	v.t.Helper()
	s := rig.NewSidecar(v.t)
	s.LockDir = rig.Dir(v.t)
	// The last two make a sidecar cheaper under emulation.
	s.Args = append([]string{"--target", v.url, "--hostnqn", hostNQN(s), "--reconnect-delay", "500ms", "--poll", "never", "--queue-size", "16"}, args...)
	return s
}

// useReleased makes a sidecar's next start that of the last release, which takes
// no UUID in a URL.
func (v volume) useReleased(s *rig.Sidecar) {
	v.t.Helper()
	s.Binary = rig.ReleasedBinary(v.t)
	s.Args[slices.Index(s.Args, "--target")+1] = v.url[:strings.LastIndex(v.url, "/")] + "/1"
}

// take runs "volume take" on a sidecar's host.
func (v volume) take(s *rig.Sidecar) {
	v.t.Helper()
	rig.Run(v.t, s.Binary, "volume", "take", "--target", v.url, "--hostnqn", hostNQN(s), "--lock-dir", s.LockDir)
}

// startVM starts a VM and its sidecar on a host of their own.
func (v volume) startVM(args ...string) *faultrig.Disk {
	v.t.Helper()
	sidecar := v.newHost(args...)
	sidecar.Start()
	return faultrig.Attach(v.t, sidecar)
}

// wantBlock checks that a block of the store is filled with one byte.
func (v volume) wantBlock(block int64, fill byte) {
	v.t.Helper()
	if got := v.Read(block*faultrig.Block, faultrig.Block); !bytes.Equal(got, faultrig.Filled(fill)) {
		v.t.Fatalf("block %d of the store starts with %q, want %q throughout", block, got[:8], fill)
	}
}

// throughout repeats a check for as long as something must not happen.
func throughout(period time.Duration, check func()) {
	for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(250 * time.Millisecond) {
		check()
	}
	check()
}

// logTime logs how long a step takes.
func logTime(t *testing.T, what string, step func()) {
	t.Helper()
	start := time.Now()
	step()
	t.Logf("%s took %.2f s", what, time.Since(start).Seconds())
}
