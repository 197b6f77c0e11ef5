//go:build e2e

package host

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/faketarget"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The load checks the bytes around each buffer, as well as those in it.
func TestMisbehavingTargetCostsOnlyItsConnection(t *testing.T) {
	t.Parallel()
	type call = *faketarget.Call
	success := func(c call, id uint16) []byte { return c.ResponsePDU(nvmespec.NewCQE(id, 0, 0)) }
	junk := func(n int) []byte { return slices.Repeat([]byte{0x5a}, n) }
	target := newFakeStorage(t, 1, nil)
	disk := target.start("--fence-time", "20ms", "--hdr-digest")
	load := disk.StartLoad(loadtest.Load{Seed: 9, Depth: 4})
	load.Advance(100)
	before := disk.Usage()

	for name, answer := range map[string]func(call) []byte{
		"unknown ID":   func(c call) []byte { return success(c, 0x7777) },
		"no data":      func(c call) []byte { return success(c, c.Entry.ID()) },
		"short data":   func(c call) []byte { return c.DataPDU(faketarget.Last|faketarget.Success, 0, junk(len(c.Data)-4)) },
		"long data":    func(c call) []byte { return c.DataPDU(faketarget.Last, 0, junk(len(c.Data)+4096)) },
		"data too far": func(c call) []byte { return c.DataPDU(faketarget.Last, len(c.Data), junk(512)) },
		"asks to read": func(c call) []byte { return c.R2TPDU(0, len(c.Data)) },
		"noise":        func(call) []byte { return junk(100) },
		"repeated ID": func(c call) []byte {
			c.Execute()
			return slices.Concat(c.DataPDU(faketarget.Last, 0, c.Data), success(c, c.Entry.ID()), success(c, c.Entry.ID()))
		},
	} {
		reconnects := disk.Now().Reconnects
		held := target.holdFirst(isFakeRead)
		read := target.await(held)
		read.Send(answer(read))
		disk.Until("a new connection after "+name, func(s control.Status) bool { return s.Reconnects > reconnects })
		load.Advance(100)
	}
	load.Finish(target)
	disk.ExpectNoGrowth(before)
}

// rewriteIdentify changes the answers for one Identify structure.
func (s *fakeStorage) rewriteIdentify(structure uint32, change func([]byte)) {
	s.Intercept(func(c *faketarget.Call) bool {
		if !c.IsAdmin(nvmespec.AdminIdentify) || c.Entry.Dword(10) != structure {
			return false
		}
		cqe, _ := c.Execute()
		change(c.Data)
		c.Respond(cqe)
		return true
	})
}

func TestUnservableNamespacesAreRefusedInOneLine(t *testing.T) {
	t.Parallel()
	with := func(change func(*faketarget.Namespace)) func(*fakeStorage) {
		ns := fakeNamespace
		change(&ns)
		return func(s *fakeStorage) { s.Do(func(sub *faketarget.Subsystem) { sub.AddNamespace(ns) }) }
	}
	claims := func(structure uint32, at int, value uint64) func(*fakeStorage) {
		return func(s *fakeStorage) {
			s.rewriteIdentify(structure, func(d []byte) { binary.LittleEndian.PutUint64(d[at:], value) })
		}
	}
	for want, prepare := range map[string]func(*fakeStorage){
		"metadata":           with(func(ns *faketarget.Namespace) { ns.MetadataBytes = 8 }),
		"zoned":              with(func(ns *faketarget.Namespace) { ns.Zoned = true }),
		"2^8 bytes":          with(func(ns *faketarget.Namespace) { ns.BlockSize = 256 }),
		"2^20 bytes":         with(func(ns *faketarget.Namespace) { ns.BlockSize = 1 << 20 }),
		"several namespaces": with(func(ns *faketarget.Namespace) { ns.ID = 2 }),
		"can be addressed":   claims(nvmespec.IdentifyNamespace, 0, 1<<63),
		"1 entry":            claims(nvmespec.IdentifyController, 514, 1),
	} {
		target := newFakeStorage(t, 1, nil)
		prepare(target)
		result := rig.Try(t, rig.Binary(t), target.flags("--socket-path", rig.Dir(t)+"/disk.sock")...)
		if result.Code != 1 || !strings.Contains(result.Stderr, want) || strings.Count(result.Stderr, "\n") != 1 {
			t.Errorf("exit code %d with %q, want 1 and one line with %q", result.Code, result.Stderr, want)
		}
	}
}

// A target that garbles its admin data for a while may cost errors, but the
// process must live, and serve again afterwards.
func TestGarbledAdminDataIsSurvived(t *testing.T) {
	t.Parallel()
	target := newFakeStorage(t, 1, nil)
	disk := target.start("--reconnect-delay", "1ms")
	disk.Write(0, 'g')
	var mu sync.Mutex
	rng, garbled := rand.New(rand.NewPCG(1, 2)), 0
	target.Intercept(func(c *faketarget.Call) bool {
		if !c.IsAdmin(nvmespec.AdminIdentify) && !c.IsAdmin(nvmespec.AdminGetLogPage) {
			return false
		}
		cqe, _ := c.Execute()
		mu.Lock()
		defer mu.Unlock()
		for range rng.IntN(400) >> rng.IntN(8) {
			c.Data[rng.IntN(min(len(c.Data), 2048))] = []byte{0, 1, 0xff, byte(rng.Uint32())}[rng.IntN(4)]
		}
		garbled++
		c.Respond(cqe)
		return true
	})
	disk.Until("enough garbling", func(control.Status) bool {
		target.ports[0].Cut()
		mu.Lock()
		defer mu.Unlock()
		return garbled > rig.Count(500, 10000)
	})
	target.Intercept(nil)
	target.ports[0].Cut()
	disk.Expect(0, 'g')
}
