package nvmespec

import (
	"errors"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode"
)

// page builds a data structure from bytes at offsets.
func page(size int, fields map[int]string) []byte {
	d := make([]byte, size)
	for offset, value := range fields {
		copy(d[offset:], value)
	}
	return d
}

var (
	controllerPage = page(IdentifyBytes, map[int]string{
		4: "abc  ", 24: "Li\x1bnux   ", 76: "\x0b\x08", 93: "\x09", 96: "\x41", 128: "\x03\x00\x00\x01", 342: "\x0a", 348: "\x80",
		386: "\xf4\x01", 514: "\x80", 520: "\x0c", 525: "\x01", 538: "\x10", 768: "nqn.x", 1792: "\x04\x01", 1803: "\x10",
	})
	namespacePage = page(IdentifyBytes, map[int]string{
		1: "\x01", 24: "\x10\x01\x01", 33: "\x09", 64: "\x03", 68: "\x07", 72: "\x1f", 92: "\x05", 99: "\x01", 104: "g", 120: "e", 130: "\x09", 134: "\x0c",
	})
	descriptorPage = page(64, map[int]string{0: "\x03\x10\x00\x00u", 20: "\x09\x02", 26: "\x04\x01\x00\x00\x02"})
	anaPage        = page(88, map[int]string{8: "\x02", 16: "\x01", 20: "\x02", 32: "\x01", 56: "\x05", 72: "\x0f"})
	discoveryPage  = page(2048, map[int]string{0: "\x07", 8: "\x01", 1024: "\x03\x01\x02", 1056: "4420  ", 1280: "nqn.x", 1536: "192.0.2.1  "})
)

func TestParseController(t *testing.T) {
	want := Controller{
		Serial: "abc", Model: "Li?nux", Subsystem: "nqn.x", TransferBytes: 1 << 20, Commands: 128, CapsuleBytes: 4096, Descriptors: 16,
		Events: EventNamespace | EventANA, VolatileCache: true, Discard: true, WriteZeroes: true, TrafficKeepsAlive: true,
		QuiesceTime: 500 * time.Millisecond, RetryDelays: [3]time.Duration{300 * time.Millisecond, 25600 * time.Millisecond},
		ANA: true, ANAChangeTime: 10 * time.Second,
	}
	if got, err := ParseController(controllerPage, 0); got != want {
		t.Errorf("%v\ngot  %+v\nwant %+v", err, got, want)
	}
}

func TestParseNamespace(t *testing.T) {
	want := Namespace{
		Size: 1 << 20, BlockSize: 4096, PhysicalBlockSize: 4096, OptimalIOSize: 128 << 10, DiscardAlignment: 32 << 10,
		ReadOnly: true, ZeroesMayUnmap: true, ANAGroup: 5, CommandSet: 2, UUID: [16]byte{'u'}, NGUID: [16]byte{'g'}, EUI64: [8]byte{'e'},
	}
	got, err := ParseNamespace(namespacePage)
	if err = errors.Join(err, got.ParseDescriptors(descriptorPage)); err != nil || got != want {
		t.Errorf("%v\ngot  %+v\nwant %+v", err, got, want)
	}
	if _, err := ParseNamespace(make([]byte, IdentifyBytes)); !errors.Is(err, ErrInactive) {
		t.Errorf("an empty page: %v", err)
	}
}

func TestParseLogs(t *testing.T) {
	for group, want := range map[uint32]ANAState{1: ANAOptimized, 5: ANAChanging, 9: ANAInaccessible} {
		if got, err := ParseANA(anaPage, group); got != want {
			t.Errorf("group %d is %v, want %v (%v)", group, got, want, err)
		}
	}
	generation, count, err := ParseDiscoveryHeader(discoveryPage)
	entries := ParseDiscoveryEntries(discoveryPage[DiscoveryRecordBytes:])
	if generation != 7 || count != 1 || len(entries) != 1 || entries[0] != (DiscoveryEntry{EntrySubsystem, "tcp", "192.0.2.1", "4420", "nqn.x", false}) {
		t.Errorf("generation %d, %d entries: %+v (%v)", generation, count, entries, err)
	}
}

func wantPrintable(t *testing.T, texts ...string) {
	if all := strings.Join(texts, ""); strings.ContainsFunc(all, unicode.IsControl) {
		t.Fatalf("control characters in %q", all)
	}
}

func FuzzIdentify(f *testing.F) {
	for _, d := range [][]byte{controllerPage[:1804], namespacePage[:136], descriptorPage} {
		f.Add(d, uint64(0))
	}
	f.Fuzz(func(t *testing.T, short []byte, caps uint64) {
		for _, d := range [][]byte{short, page(IdentifyBytes, map[int]string{0: string(short)})} {
			if c, err := ParseController(d, Capabilities(caps)); err == nil {
				wantPrintable(t, c.Serial, c.Model, c.Subsystem)
				if c.TransferBytes < 0 || c.CapsuleBytes < 0 || c.CapsuleBytes > 1<<20 {
					t.Fatalf("absurd limits: %+v", c)
				}
			}
			if l, _ := ParseCommandLimits(d, Capabilities(caps)); l.WriteZeroesBytes < 0 {
				t.Fatalf("absurd limits: %+v", l)
			}
			ns, err := ParseNamespace(d)
			if size := ns.BlockSize; err == nil && (size < 512 || size > MaxBlockSize || int64(ns.Size) <= 0 || ns.Size%uint64(size) != 0 ||
				ns.PhysicalBlockSize < size || ns.PhysicalBlockSize&(ns.PhysicalBlockSize-1) != 0) {
				t.Fatalf("absurd namespace: %+v", ns)
			}
			_ = ns.ParseDescriptors(d)
			if ids := ParseNamespaceList(d); len(ids) > len(d)/4 {
				t.Fatalf("%d namespaces in %d bytes", len(ids), len(d))
			}
		}
	})
}

func FuzzLogPages(f *testing.F) {
	f.Add(anaPage, uint32(5))
	f.Add(discoveryPage, uint32(1))
	f.Fuzz(func(t *testing.T, d []byte, group uint32) {
		if state, err := ParseANA(d, group); err == nil && state.String() == "" {
			t.Fatalf("ANA state %d", state)
		}
		if _, count, _ := ParseDiscoveryHeader(d); count < 0 || count > MaxDiscoveryEntries {
			t.Fatalf("%d entries", count)
		}
		for _, e := range ParseDiscoveryEntries(d) {
			wantPrintable(t, e.Address, e.Service, e.Subsystem)
		}
	})
}

func TestPhysicalBlockIsAtomicAndAtMost4KiB(t *testing.T) {
	const granularity, atomicUnit = 1 << 4, 1 << 1 // which of them the namespace states
	for _, c := range []struct {
		features, npwg, nawupf byte // counted in blocks of 512 bytes, from zero
		physical, optimal      uint32
	}{
		{granularity, 7, 7, 512, 4096},
		{granularity | atomicUnit, 31, 0, 512, 16384},
		{granularity | atomicUnit, 7, 7, 4096, 0},
		{granularity | atomicUnit, 31, 31, 4096, 16384},
		{granularity | atomicUnit, 11, 31, 512, 0},
		{atomicUnit, 7, 7, 512, 0},
	} {
		d := make([]byte, IdentifyBytes)
		d[1], d[24], d[36], d[64], d[130] = 1, c.features, c.nawupf, c.npwg, 9
		if ns, err := ParseNamespace(d); err != nil || ns.PhysicalBlockSize != c.physical || ns.OptimalIOSize != c.optimal {
			t.Errorf("%+v: physical %d, optimal %d, %v", c, ns.PhysicalBlockSize, ns.OptimalIOSize, err)
		}
	}
}

// reportPage lists one host twice, as an array does that has a controller on each path.
var reportPage = page(4096, map[int]string{0: "\x09", 4: "\x01\x03", 9: "\x01", 72: "k", 80: "a", 130: "\x01", 136: "k", 144: "a", 200: "l", 208: "b"})

func TestParseReservations(t *testing.T) {
	want := Reservations{9, WriteExclusive, true, []Registrant{{[16]byte{'a'}, 'k', true}, {[16]byte{'b'}, 'l', false}}}
	if got, err := ParseReservations(reportPage); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%v\ngot  %+v\nwant %+v", err, got, want)
	}
	if _, err := ParseReservations(reportPage[:3*64]); err == nil {
		t.Error("a report that lacks a registrant was taken for whole")
	}
}

func FuzzReservations(f *testing.F) {
	f.Add(reportPage[:256])
	f.Fuzz(func(t *testing.T, d []byte) {
		if r, err := ParseReservations(d); err == nil && 64*(len(r.Registrants)+1) > len(d) {
			t.Errorf("%d bytes gave %d registrants", len(d), len(r.Registrants))
		}
	})
}
