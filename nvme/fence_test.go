package nvme

import (
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// linuxFence is three keep-alive timeouts and the margin.
const linuxFence = 15500 * time.Millisecond

func TestAFenceHoldsOnlyOverlappingWrites(t *testing.T) {
	for _, op := range []block.Op{block.OpWrite, block.OpDiscard, block.OpWriteZeroes} {
		b := newBed(t, "rdma").open()
		b.orphan(request(op, 8192, 4096))
		for _, req := range []*block.Request{write(4096), write(12288), request(block.OpRead, 8192, 512), request(block.OpFlush, 0, 0)} {
			b.quickly(req)
		}
		if s := b.host.Status(); len(s.Fences) != 1 || s.Fences[0].Offset != 8192 || s.Fences[0].Length != 4096 {
			t.Errorf("fences: %+v", s.Fences)
		}
		if err := b.takes(fenceTime(), request(op, 12288-512, 1024)); err != nil || b.host.Status().FenceWaits != 1 {
			t.Errorf("%v; %+v", err, b.host.Status())
		}
	}
}

func TestAWriteThatRacedWithAReplayIsRepeatedAfterTheFence(t *testing.T) {
	b := newBed(t, "rdma", "rdma").open()
	reqs := []*block.Request{write(0), write(0)}
	for i, req := range reqs {
		req.Segments[0].Data[0], b.links[i].hanging = byte(i), true
	}
	b.submit(reqs...)
	b.wait(10 * time.Millisecond)
	survivor := b.links[1].conns[1]
	slow := survivor.pending[len(survivor.pending)-1]
	racer, lost := reqs[slow.data[0]], reqs[1-slow.data[0]]

	b.links[1].hanging, b.links[0].refusing = false, true
	if b.links[0].cut(); !b.work(time.Second, lost) {
		t.Fatal("the lost write was not replayed")
	}
	survivor.execute(slow)
	b.work(time.Minute, racer)
	acknowledged := b.ns.Read(0, 512)[0]
	if b.wait(time.Minute); b.ns.Read(0, 512)[0] != acknowledged || racer.Err != nil {
		t.Errorf("the block changed after both writes were acknowledged (%v)", racer.Err)
	}
}

func TestFenceTimeFollowsTheTarget(t *testing.T) {
	for want, adjust := range map[time.Duration]func(*bed){
		10500 * time.Millisecond: func(b *bed) { b.subsystem.TBKAS = false },
		20500 * time.Millisecond: func(b *bed) { b.subsystem.TBKAS, b.subsystem.KeepAliveStep = false, 10000 },
		17500 * time.Millisecond: func(b *bed) { b.subsystem.CQT = 2000 },
		3 * time.Second:          func(b *bed) { b.options.FenceTime = 3 * time.Second },
	} {
		b := newBed(t, "rdma")
		b.subsystem.TBKAS, b.subsystem.KeepAliveStep, b.subsystem.CQT = true, 1000, 0
		adjust(b)
		b.open().orphan(write(0))
		_ = b.takes(want, write(0))
	}
}

func TestSomeReplaysWaitOutTheirOwnFence(t *testing.T) {
	for name, prepare := range map[string]func(*bed, *block.Request){
		"merged":     func(_ *bed, req *block.Request) { req.Flags = block.Merged },
		"not stored": func(b *bed, _ *block.Request) { b.full = true },
	} {
		b, req := newBed(t, "rdma").open(), write(0)
		prepare(b, req)
		b.links[0].hanging = true
		b.submit(req)
		b.wait(10 * time.Millisecond)
		b.links[0].hanging = false
		if b.links[0].cut(); b.work(fenceTime()-fenceMargin, req) || !b.work(time.Second, req) || req.Err != nil {
			t.Errorf("%s: ended at %v with %v", name, b.ended[req], req.Err)
		}
	}
}

func replay(offset uint64) *block.Request {
	req := write(offset)
	req.Flags = block.Replay
	return req
}

func TestRestart(t *testing.T) {
	restart := func(t *testing.T, before func(*bed)) (b *bed, oldRun uint64) {
		b = newBed(t, "rdma").open()
		before(b)
		oldRun = b.host.Run()
		b.crash()
		return b.open(), oldRun
	}
	t.Run("after a clean stop only the stored fences hold", func(t *testing.T) {
		b, _ := restart(t, func(b *bed) {
			b.orphan(write(0))
			b.wait(5 * time.Second)
			b.run(b.host.Stop)
		})
		b.quickly(write(4096))
		_ = b.takes(fenceTime()-5*time.Second, write(0))
	})
	t.Run("after a crash all writes wait, and reads do not", func(t *testing.T) {
		b, oldRun := restart(t, func(*bed) {})
		b.run(func() { b.host.Recovered(oldRun + 1) })
		b.quickly(request(block.OpRead, 0, 512))
		_ = b.takes(fenceTime(), write(1<<20))
	})
	t.Run("too many replays wait behind one fence", func(t *testing.T) {
		b, oldRun := restart(t, func(*bed) {})
		var replays []*block.Request
		for i := range uint64(2 * mostReplayFences) {
			replays = append(replays, replay(i*4096))
		}
		b.submit(replays...)
		b.run(func() { b.host.Recovered(oldRun) })
		if b.work(fenceTime()-time.Second, replays[0]) || len(b.host.Status().Fences) != 1 || len(b.ended) > 0 {
			t.Errorf("%d have ended, behind %d fences", len(b.ended), len(b.host.Status().Fences))
		}
		if b.wait(5 * time.Second); len(b.ended) != len(replays) {
			t.Errorf("%d of %d have ended", len(b.ended), len(replays))
		}
	})
	for name, before := range map[string]func(*bed){
		"replays narrow the fence":   func(*bed) {},
		"even without the old state": func(b *bed) { clear(b.files) },
	} {
		t.Run(name, func(t *testing.T) {
			b, oldRun := restart(t, before)
			alone, first, second := replay(0), replay(1<<20), replay(1<<20+512)
			b.submit(alone, first, second)
			b.run(func() { b.host.Recovered(oldRun) })
			if b.quickly(write(4096)); !b.work(100*time.Millisecond, alone) || b.ended[first]+b.ended[second] != 0 {
				t.Error("a replay must pass its own fence, and no other")
			}
			_ = b.takes(fenceTime(), write(0))
		})
	}
}

// storedV1 is a file as the first release wrote it. Every build must read it.
const storedV1 = `{"version":1,"boot_id":"first","run":"77","clean":false,"fence_time_ms":15500,"fences":[` +
	`{"offset":4096,"length":512,"until_uptime_ms":9000},{"offset":0,"length":1,"until_uptime_ms":10},` +
	`{"offset":0,"length":9223372036854775807,"until_uptime_ms":8000,"crashed_run":"76"}]}`

func TestStateFileVersion1(t *testing.T) {
	s, err := parseRecord([]byte(storedV1))
	if err != nil {
		t.Fatal(err)
	}
	if again, _ := json.Marshal(s); string(again) != storedV1 {
		t.Errorf("it is now written as %s", again)
	}
	want := fenceSet{
		{offset: 4096, length: 512, until: 9 * time.Second, promised: 9 * time.Second},
		{length: math.MaxInt64, until: 8 * time.Second, promised: 8 * time.Second, run: 76},
		wholeDisk(77, time.Second+linuxFence),
	}
	if got := s.inherit("first", time.Second, time.Second); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
	if got := s.inherit("second", time.Second, time.Second); len(got) != 4 || slices.ContainsFunc(got, func(f fence) bool { return f.until != linuxFence }) {
		t.Errorf("just after a reboot: %+v", got)
	}
	// The crashed process's writes may be in a disk that is still stalled.
	if got := s.inherit("second", time.Minute, time.Minute); !reflect.DeepEqual(got, fenceSet{wholeDisk(77, linuxFence)}) {
		t.Errorf("long after a reboot: %+v", got)
	}
}

func TestAStateFileThatWeDoNotUnderstandIsRefusedAndKept(t *testing.T) {
	for content, want := range map[string]string{
		"":                     "not a state file",
		storedV1[:60]:          "not a state file",
		`{"version":2,"x":{}}`: "format version 2",
		strings.Replace(storedV1, `"length":512`, `"length":0`, 1): "damaged",
		strings.Replace(storedV1, `15500`, `-1`, 1):                "damaged",
	} {
		b := newBed(t, "rdma")
		b.files["state"] = []byte(content)
		if wantError(t, b.tryOpen(), want, "delete it once"); string(b.files["state"]) != content {
			t.Errorf("%q was overwritten", content)
		}
	}
}

func TestStoreDoesNotFollowAPlantedLink(t *testing.T) {
	dir := t.TempDir()
	path, victim := filepath.Join(dir, "state"), filepath.Join(dir, "victim")
	if err := os.Symlink(victim, path+".new"); err != nil {
		t.Fatal(err)
	}
	err := files{}.Store(path, []byte("new"))
	got, _ := files{}.Load(path)
	if entries, _ := os.ReadDir(dir); err != nil || string(got) != "new" || len(entries) != 1 {
		t.Errorf("%v; read %q; the folder has %v", err, got, entries)
	}
}

func FuzzStateFile(f *testing.F) {
	f.Add([]byte(storedV1), "first")
	f.Add([]byte(storedWithWriter), "first")
	f.Add([]byte(`{"version":1,"run":"1","clean":true}`), "")
	f.Fuzz(func(t *testing.T, data []byte, boot string) {
		s, err := parseRecord(data)
		if err != nil {
			return
		}
		const now = time.Second
		fences := s.inherit(boot, now, now)
		for _, f := range fences {
			if f.until > now+maxFenceTime || fences.holdsUntil(f.offset, 1, 1, false) < f.until || fences.last() < f.until {
				t.Fatalf("%+v holds for too long, or not at all", f)
			}
		}
		if !s.Clean && s.Boot == boot && s.FenceTime > 0 && fences.holdsUntil(1<<40, 512, 0, false) <= now {
			t.Fatal("a crash left the disk unfenced")
		}
	})
}
