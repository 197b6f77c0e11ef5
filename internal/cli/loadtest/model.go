package loadtest

import (
	"bytes"
	"fmt"
	"io"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
)

// version names the contents of a sector. Those above given are writes.
type version uint64

const (
	unknown version = iota // never written, discarded, or hit by a failed request
	zeroes
	given // as in the model's contents
)

const poisonByte = 0xa5

// model is what a range of the disk must hold.
type model struct {
	seed     uint64
	first    uint64 // the disk's sector at which the range begins
	versions []version
	latest   version
	contents []byte // of the range, if the load only reads
	// users counts the open reads of each sector, or is -1 during a change.
	users []int32
}

// span is a range of the model's sectors.
type span struct{ start, count int }

// claim reserves s, unless an open request would make the outcome ambiguous.
func (m *model) claim(s span, change bool) bool {
	users := m.users[s.start:][:s.count]
	for _, n := range users {
		if n < 0 || n > 0 && change {
			return false
		}
	}
	m.count(s, change, 1)
	return true
}

func (m *model) release(s span, change bool) { m.count(s, change, -1) }

func (m *model) count(s span, change bool, delta int32) {
	if change {
		delta = -delta
	}
	for i := range s.count {
		m.users[s.start+i] += delta
	}
}

func (m *model) set(s span, v version) {
	for i := range s.count {
		m.versions[s.start+i] = v
	}
}

// fill writes the contents of s into data.
func (m *model) fill(data []byte, s span) {
	for i := range s.count {
		m.render(data[i*frontend.SectorSize:][:frontend.SectorSize], s.start+i)
	}
}

// render writes a sector's contents. They begin with its number and version, so
// that misplaced or stale data says where it came from.
func (m *model) render(data []byte, i int) {
	sector, v := m.first+uint64(i), uint64(m.versions[i])
	switch m.versions[i] {
	case zeroes:
		clear(data)
		return
	case given:
		copy(data, m.contents[i*frontend.SectorSize:])
		return
	}
	le.PutUint64(data, sector)
	le.PutUint64(data[8:], v)
	x := (m.seed*golden+sector)*golden + v
	for at := 16; at < frontend.SectorSize; at += 8 {
		x = (x ^ x>>29 + 1) * golden
		le.PutUint64(data[at:], x)
	}
}

// golden is 2^64 divided by the golden ratio, which mixes bits well.
const golden = 0x9e3779b97f4a7c15

// compare checks data against s, and returns how many of its bytes were known.
func (m *model) compare(data []byte, s span) (known uint64, err error) {
	var want [frontend.SectorSize]byte
	for i := s.start; i < s.start+s.count; i, data = i+1, data[frontend.SectorSize:] {
		if m.versions[i] == unknown {
			continue
		}
		m.render(want[:], i)
		if got := data[:frontend.SectorSize]; !bytes.Equal(got, want[:]) {
			at := 0
			for got[at] == want[at] {
				at++
			}
			should := m.describe(want[:])
			if m.versions[i] == given {
				should = "as it was before the load"
			}
			return known, fmt.Errorf("%w: sector %d differs from byte %d on: it should be %s, and begins like %s",
				ErrCorrupt, m.first+uint64(i), at, should, m.describe(got))
		}
		known += frontend.SectorSize
	}
	return known, nil
}

// describe never quotes the data, which may be somebody else's.
func (m *model) describe(data []byte) string {
	switch sector, v := le.Uint64(data), version(le.Uint64(data[8:])); {
	case sector == 0 && v == 0:
		return "zeroes"
	case isPoison(data[:16]):
		return "a buffer that nothing was read into"
	case v > given && v <= m.latest:
		return fmt.Sprintf("version %d of sector %d", v, sector)
	default:
		return "data that this load did not write"
	}
}

// check compares the whole range with a disk.
func (m *model) check(disk io.ReaderAt) error {
	data := make([]byte, scratchSize)
	for s := (span{}); s.start < len(m.versions); s.start += s.count {
		s.count = min(len(data)/frontend.SectorSize, len(m.versions)-s.start)
		if _, err := disk.ReadAt(data[:s.count*frontend.SectorSize], (int64(m.first)+int64(s.start))*frontend.SectorSize); err != nil {
			return err
		}
		if _, err := m.compare(data, s); err != nil {
			return err
		}
	}
	return nil
}

func poison(b []byte) {
	if len(b) > 0 {
		b[0] = poisonByte
	}
	for n := 1; n < len(b); n *= 2 {
		copy(b[n:], b[:n])
	}
}

func isPoison(b []byte) bool { return bytes.Count(b, []byte{poisonByte}) == len(b) }
