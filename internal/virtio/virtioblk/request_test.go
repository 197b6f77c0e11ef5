package virtioblk

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/guestmem"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/memtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtq"
)

var testInfo = block.Info{
	Size: 1 << 20, BlockSize: 4096, PhysicalBlockSize: 16384, OptimalIOSize: 65536,
	MaxDiscard: 1 << 40, MaxWriteZeroes: 8192, DiscardAlignment: 8192,
}

func header(kind uint32, sector uint64, rest ...byte) []byte {
	return append(le.AppendUint64(le.AppendUint64(nil, uint64(kind)), sector), rest...)
}

func span(sector uint64, count, flags uint32) []byte {
	return le.AppendUint32(le.AppendUint32(le.AppendUint64(nil, sector), count), flags)
}

// frame lays out both streams with gaps, cut at random places.
func frame(rng *rand.Rand, region *guestmem.Region, readable []byte, writable int) *virtq.Chain {
	c := &virtq.Chain{ReadBytes: uint64(len(readable)), WriteBytes: uint64(writable)}
	at := 0
	for _, stream := range [][]byte{readable, bytes.Repeat([]byte{0xee}, writable)} {
		c.Readable = len(c.Buffers)
		for len(stream) > 0 {
			n := min(len(stream), []int{1, 7, 16, 17, 512, 4096, 1 << 20}[rng.IntN(7)])
			data := region.Bytes()[at : at+n]
			stream = stream[copy(data, stream):]
			c.Buffers = append(c.Buffers, block.Segment{Data: data, Region: region, Offset: uint64(at)})
			at += n + rng.IntN(5)
		}
	}
	return c
}

func join(t *testing.T, segments []block.Segment) (all []byte) {
	for _, s := range segments {
		if len(s.Data) == 0 || &s.Data[0] != &s.Region.Bytes()[s.Offset] {
			t.Fatalf("the segment of %d bytes at %d is empty or out of place", len(s.Data), s.Offset)
		}
		all = append(all, s.Data...)
	}
	return all
}

func TestEveryRequestInAnyFraming(t *testing.T) {
	data := make([]byte, 8192)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	type request struct {
		op             block.Op
		flags          block.Flags
		offset, length uint64
	}
	cases := map[string]struct {
		readable []byte
		in       int // writable bytes before the status
		readOnly bool
		noFlush  bool
		want     *request // nil if the device never sees it
		status   byte
	}{
		"read":                {readable: header(typeIn, 8), in: 8192, want: &request{block.OpRead, 0, 4096, 8192}},
		"read the last block": {readable: header(typeIn, 2040), in: 4096, readOnly: true, noFlush: true, want: &request{block.OpRead, 0, 1<<20 - 4096, 4096}},
		"write":               {readable: header(typeOut, 16, data...), want: &request{block.OpWrite, 0, 8192, 8192}},
		"write with barrier":  {readable: header(typeOut|typeBarrier, 0, data...), want: &request{block.OpWrite, 0, 0, 8192}},
		"write through":       {readable: header(typeOut, 0, data...), noFlush: true, want: &request{block.OpWrite, block.Durable, 0, 8192}},
		"flush":               {readable: header(typeFlush, 12345), want: &request{op: block.OpFlush}},
		"discard":             {readable: header(typeDiscard, 1, span(8, 24, 0)...), want: &request{block.OpDiscard, 0, 4096, 12288}},
		"zeroes":              {readable: header(typeWriteZeroes, 0, span(8, 16, 1)...), noFlush: true, want: &request{block.OpWriteZeroes, block.Unmap | block.Durable, 4096, 8192}},
		"empty read":          {readable: header(typeIn, 0)},
		"empty discard":       {readable: header(typeDiscard, 0, span(8, 0, 0)...)},

		"no header":             {in: 4096, status: statusIOError},
		"short header":          {readable: header(typeFlush, 0)[:15], status: statusIOError},
		"misaligned sector":     {readable: header(typeIn, 1), in: 4096, status: statusIOError},
		"misaligned length":     {readable: header(typeIn, 0), in: 512, status: statusIOError},
		"past the end":          {readable: header(typeIn, 2040), in: 8192, status: statusIOError},
		"sector that overflows": {readable: header(typeOut, 1<<55, data...), status: statusIOError},
		"end that overflows":    {readable: header(typeIn, math.MaxUint64-7), in: 8192, status: statusIOError},
		"read into readable":    {readable: header(typeIn, 0, data...), status: statusIOError},
		"write from writable":   {readable: header(typeOut, 0), in: 4096, status: statusIOError},
		"write, read-only":      {readable: header(typeOut, 0, data...), readOnly: true, status: statusIOError},
		"discard, read-only":    {readable: header(typeDiscard, 0, span(0, 8, 0)...), readOnly: true, status: statusIOError},
		"discard past the end":  {readable: header(typeDiscard, 0, span(2040, 16, 0)...), status: statusIOError},
		"too many zeroes":       {readable: header(typeWriteZeroes, 0, span(0, 24, 0)...), status: statusIOError},
		"short range":           {readable: header(typeDiscard, 0, span(0, 8, 0)[:15]...), status: statusIOError},
		"unknown type":          {readable: header(14, 0), status: statusUnsupported},
		"discard with unmap":    {readable: header(typeDiscard, 0, span(0, 8, 1)...), status: statusUnsupported},
		"unknown flag":          {readable: header(typeWriteZeroes, 0, span(0, 8, 2)...), status: statusUnsupported},
		"two ranges":            {readable: header(typeDiscard, 0, slices.Repeat(span(0, 8, 0), 2)...), status: statusUnsupported},
	}
	region := memtest.Region(t, 0, 1<<16)
	var r Request // shared, as a worker's is
	for name, c := range cases {
		info, accepted := testInfo, uint64(featureFlush)
		if info.ReadOnly = c.readOnly; c.noFlush {
			accepted = 0
		}
		disk := NewDisk(info, "", accepted)
		for seed := range uint64(50) {
			chain := frame(rand.New(rand.NewPCG(seed, 0)), region, c.readable, c.in+1)
			submit, err := disk.Parse(chain, &r)
			if got := (request{r.Op, r.Flags, r.Offset, r.Length}); err != nil || submit != (c.want != nil) || submit && got != *c.want {
				t.Fatalf("%s, seed %d: submit %v, %+v, %v, %v", name, seed, submit, got, r.Err, err)
			}
			want := bytes.Repeat([]byte{0xee}, c.in)
			switch {
			case submit && r.Op == block.OpRead:
				want = data[:c.in]
				rest := want
				for _, s := range r.Segments {
					rest = rest[copy(s.Data, rest):]
				}
				fallthrough
			case submit && r.Op == block.OpWrite:
				if !bytes.Equal(join(t, r.Segments), data[:r.Length]) {
					t.Fatalf("%s, seed %d: the segments are not the data", name, seed)
				}
			case submit && len(r.Segments) != 0:
				t.Fatalf("%s has segments", name)
			}
			r.Finish()
			if got := join(t, chain.Buffers[chain.Readable:]); !bytes.Equal(got[:c.in], want) || got[c.in] != c.status || int(r.Written) != c.in+1 {
				t.Fatalf("%s, seed %d: status %d, used length %d, or wrong data", name, seed, got[c.in], r.Written)
			}
		}
	}
}

func TestSerial(t *testing.T) {
	region, rng := memtest.Region(t, 0, 4096), rand.New(rand.NewPCG(1, 0))
	for _, c := range []struct{ serial, want string }{
		{"abc", "abc" + string(make([]byte, 17))}, {"12345678901234567890", "12345678901234567890\xee\xee"}, {"abcdef", "abcd"},
	} {
		disk, chain := NewDisk(testInfo, c.serial, 0), frame(rng, region, header(typeGetID, 0), len(c.want)+1)
		var r Request
		if submit, err := disk.Parse(chain, &r); submit || err != nil {
			t.Fatal(submit, err)
		}
		r.Finish()
		if got := string(join(t, chain.Buffers[chain.Readable:])); got != c.want+"\x00" {
			t.Errorf("serial %q reads as %q", c.serial, got)
		}
	}
	if CheckSerial("12345678901234567890") != nil || CheckSerial("123456789012345678901") == nil {
		t.Error("the limit is not 20 bytes")
	}
}

func TestRequestWithoutAStatusByteIsCorrupt(t *testing.T) {
	disk := NewDisk(testInfo, "", 0)
	chain := frame(rand.New(rand.NewPCG(1, 0)), memtest.Region(t, 0, 4096), header(typeFlush, 0), 0)
	if _, err := disk.Parse(chain, new(Request)); !errors.Is(err, virtq.ErrCorrupt) {
		t.Error(err)
	}
}

func TestConfigSpace(t *testing.T) {
	disk := NewDisk(testInfo, "", 0)
	want := []byte{
		0: 0, 8, 0, 0, 0, 0, 0, 0, // capacity
		12: 126,
		20: 0, 16, // blk_size
		24: 2, 0, 4, 0, 16, // topology
		32: 1, 0, 0, 1, // writeback, num_queues
		36: 0xf8, 0xff, 0x3f, 0, 1, 0, 0, 0, 16, // discard
		48: 16, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, // write zeroes
	}
	if got := disk.Config(256); !bytes.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestOnlyWhatWorksIsOffered(t *testing.T) {
	const optional = featureReadOnly | featureDiscard | featureWriteZeroes
	for want, change := range map[uint64]func(*block.Info){
		featureDiscard | featureWriteZeroes: func(*block.Info) {},
		featureWriteZeroes:                  func(i *block.Info) { i.MaxDiscard = 0 },
		featureDiscard:                      func(i *block.Info) { i.MaxWriteZeroes = 0 },
		featureReadOnly:                     func(i *block.Info) { i.ReadOnly = true },
	} {
		info := testInfo
		change(&info)
		if disk := NewDisk(info, "", 0); disk.Features()&optional != want {
			t.Errorf("%+v offers %#x", info, disk.Features())
		}
	}
}
