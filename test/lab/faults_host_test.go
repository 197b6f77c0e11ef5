//go:build e2e

package lab

import (
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"os"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// newKey makes a secret as nvme-cli does, without the cost of a process.
func (r *faultRun) newKey() string {
	var key []byte
	for range 4 {
		key = binary.LittleEndian.AppendUint64(key, r.rng.Uint64())
	}
	key = binary.LittleEndian.AppendUint32(key, crc32.ChecksumIEEE(key))
	return "DHHC-1:00:" + base64.StdEncoding.EncodeToString(key) + ":"
}

func (r *faultRun) storeKey(key string) {
	if err := os.WriteFile(r.keyFile+".new", []byte(key+"\n"), 0o600); err != nil {
		r.t.Fatal(err)
	}
	if err := os.Rename(r.keyFile+".new", r.keyFile); err != nil {
		r.t.Fatal(err)
	}
}

// changeKey gives the file and the target a new key, in either order.
func (r *faultRun) changeKey(between func()) {
	key := r.newKey()
	steps := []func(){func() { r.storeKey(key) }, func() { r.subsystem.SetHostKey(r.hostNQN, key) }}
	first := r.rng.IntN(2)
	steps[first]()
	between()
	steps[1-first]()
}

// rotateKey is done in good time: the old key would fail the reconnect after it.
func (r *faultRun) rotateKey(p *faultPath) {
	r.changeKey(func() {
		// A path that drops by itself now stays down until the second change.
		before := r.Now()
		r.Until("commands to flow", func(s control.Status) bool { return s.Commands >= before.Commands+10 || s.State != control.StateLive })
	})
	r.reconnect(p)
}

// rotateKeyLate has a reconnect come between the two changes.
func (r *faultRun) rotateKeyLate(p *faultPath) {
	r.changeKey(func() { r.beRefused(p) })
}

func (r *faultRun) rotateKeyLong(*faultPath) {
	r.changeKey(func() {
		for _, p := range r.paths {
			r.beRefused(p)
		}
		r.watcher.UntilStuck(nvme.WaitPath)
	})
}

// beRefused tries twice. If the path has just dropped by itself, its connect began
// while the keys still agreed, and may succeed.
func (r *faultRun) beRefused(p *faultPath) {
	refused := func(s control.Status) bool {
		return strings.Contains(s.Paths[p.index].Error, "refused the host's secret")
	}
	for range 2 {
		before := r.Now().Paths[p.index]
		p.Down()
		p.Up()
		after := r.Until("the path to connect or be refused", func(s control.Status) bool {
			now := s.Paths[p.index]
			return refused(s) || now.State == control.StateLive && (before.State != control.StateLive || now.Reconnects > before.Reconnects)
		})
		if refused(after) {
			return
		}
	}
	r.t.Fatal("the path connected with a key that the target does not have")
}

// blockLog has the sidecar lose a path, regain it and serve, while it cannot log that.
func (r *faultRun) blockLog(p *faultPath) {
	var logged int
	r.WithLogBlocked(func() {
		logged = len(r.Log())
		r.reconnect(p)
		r.WaitBlockedOnLog()
		r.load.Advance(30)
	})
	r.Until("the log to flow again", func(control.Status) bool { return len(r.Log()) > logged })
}
