package nbd

import (
	"errors"
	"io"
	"sync"
)

var errDisconnected = errors.New("the client has disconnected")

var writeBuffers = sync.Pool{New: func() any { return new([ChunkSize]byte) }}

// chunk is a worker's share of a request. Only writes and structured reads have several.
type chunk struct {
	request *request
	offset  uint64
	length  int
	payload *[ChunkSize]byte // of a write; from writeBuffers
}

// receiver cuts a connection's requests into chunks.
type receiver struct {
	mu        mutex
	agreement *agreement
	in        io.Reader
	header    [requestSize]byte
	current   *request // has chunks left, or is nil
	taken     uint32   // bytes of current
	err       error    // sticky, so that every worker gets it
}

func (rx *receiver) next() (c chunk, err error) {
	rx.mu.Lock()
	defer rx.mu.Unlock()
	if rx.err == nil {
		c, rx.err = rx.receiveChunk()
	}
	return c, rx.err
}

func (rx *receiver) receiveChunk() (chunk, error) {
	if rx.current == nil {
		r, err := rx.receiveRequest()
		if err != nil {
			return chunk{}, err
		}
		// A write that is refused still has its payload to be received.
		if r.command != cmdWrite && (r.command != cmdRead || !rx.agreement.structured || r.failed()) {
			return chunk{request: r}, nil
		}
		r.unfinished.Store(max(1, int32((r.length+ChunkSize-1)/ChunkSize)))
		rx.current, rx.taken = r, 0
	}
	r := rx.current
	length := min(r.length-rx.taken, ChunkSize)
	c := chunk{request: r, offset: r.offset + uint64(rx.taken), length: int(length)}
	if rx.taken += length; rx.taken == r.length {
		rx.current = nil
	}
	if r.command == cmdWrite {
		c.payload = writeBuffers.Get().(*[ChunkSize]byte)
		if _, err := io.ReadFull(rx.in, c.payload[:length]); err != nil {
			writeBuffers.Put(c.payload)
			return chunk{}, err
		}
	}
	return c, nil
}

func (rx *receiver) receiveRequest() (*request, error) {
	if _, err := io.ReadFull(rx.in, rx.header[:]); err != nil {
		return nil, err
	}
	r, err := parseRequest(&rx.header)
	if err != nil {
		return nil, err
	}
	if r.command == cmdDisc {
		return nil, errDisconnected
	}
	r.fail(rx.agreement.check(r))
	return r, nil
}
