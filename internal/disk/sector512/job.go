package sector512

import (
	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/rangelock"
)

// job carries one request from Submit to Poll. Jobs are reused.
type job struct {
	// Range is the whole blocks that it touches, and exclusive for a read-modify-write.
	// Its tag is the job's index, and the tag of its parts.
	rangelock.Range
	req *block.Request // nil while the job is spare
	err error

	reading  bool // its parts are the reads of the old data
	canceled bool

	parts    [3]block.Request // at most a head, a middle and a tail
	open     int              // of the parts
	segments []block.Segment
	edges    []byte // two blocks, while it needs padding
}

// measure works out which blocks the request touches.
func (j *job) measure(blockSize uint64) {
	r := j.req
	j.Exclusive, j.Writes = false, r.Op.Modifies()
	j.From, j.To = r.Offset&^(blockSize-1), (r.Offset+r.Length+blockSize-1)&^(blockSize-1)
	switch r.Op {
	case block.OpFlush:
		j.From, j.To = 0, 0
	case block.OpDiscard: // is advice, so partial blocks can stay as they are
		j.From, j.To = j.middle(blockSize)
	case block.OpWrite, block.OpWriteZeroes:
		j.Exclusive = j.partial()
	case block.OpRead:
	}
}

// middle is the blocks that the request covers entirely. It may be empty.
func (j *job) middle(blockSize uint64) (from, to uint64) {
	from = (j.req.Offset + blockSize - 1) &^ (blockSize - 1)
	return from, max(from, (j.req.Offset+j.req.Length)&^(blockSize-1))
}

func (j *job) partial() bool { return j.To-j.From != j.req.Length }

// padding is how many bytes of the job's blocks lie before and after the request.
func (j *job) padding() (before, after uint64) {
	return j.req.Offset - j.From, j.To - j.req.Offset - j.req.Length
}

// edgeBlocks are the buffers for the first and the last block. They are the same
// buffer if that is the same block.
func (j *job) edgeBlocks() (first, last []byte) {
	size := len(j.edges) / 2
	if j.To-j.From == uint64(size) {
		return j.edges[:size], j.edges[:size]
	}
	return j.edges[:size], j.edges[size:]
}

func (j *job) addPart(op block.Op, flags block.Flags, from, to uint64, segments []block.Segment) {
	j.parts[j.open] = block.Request{Op: op, Flags: flags, Tag: j.Tag, Offset: from, Length: to - from, Segments: segments}
	j.open++
}

// planEdges reads or writes each block that the request covers only in part.
func (j *job) planEdges(op block.Op, flags block.Flags) {
	before, after := j.padding()
	first, last := j.edgeBlocks()
	size := uint64(len(first))
	j.segments = append(j.segments[:0], block.Segment{Data: first}, block.Segment{Data: last})
	if before > 0 {
		j.addPart(op, flags, j.From, j.From+size, j.segments[:1])
	}
	if after > 0 && (before == 0 || j.To-j.From > size) {
		j.addPart(op, flags, j.To-size, j.To, j.segments[1:])
	}
}

// planPadded is the read or write, widened to whole blocks.
func (j *job) planPadded(flags block.Flags) {
	before, after := j.padding()
	first, last := j.edgeBlocks()
	j.segments = j.segments[:0]
	if before > 0 {
		j.segments = append(j.segments, block.Segment{Data: first[:before]})
	}
	j.segments = append(j.segments, j.req.Segments...)
	if after > 0 {
		j.segments = append(j.segments, block.Segment{Data: last[uint64(len(last))-after:]})
	}
	j.addPart(j.req.Op, flags, j.From, j.To, j.segments)
}

// planMerge makes the change, once the old data is in the edge blocks.
func (j *job) planMerge() {
	r := j.req
	if r.Op == block.OpWrite {
		j.planPadded(r.Flags | block.Merged)
		return
	}
	before, after := j.padding()
	first, last := j.edgeBlocks()
	size := uint64(len(first))
	clear(first[before:min(before+r.Length, size)])
	clear(last[size-min(after+r.Length, size) : size-after])
	j.planEdges(block.OpWrite, r.Flags&^block.Unmap|block.Merged)
	if from, to := j.middle(size); from < to {
		j.addPart(block.OpWriteZeroes, r.Flags, from, to, nil)
	}
}
