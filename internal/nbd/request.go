package nbd

import (
	"fmt"
	"sync/atomic"
)

type request struct {
	flags, command uint16
	cookie, offset uint64
	length         uint32

	failure    atomic.Pointer[failure] // the first; later chunks then skip the device
	unfinished atomic.Int32            // chunks; whoever finishes the last ends the reply
}

// failure is an error that the client is told of, and that the connection survives.
type failure struct {
	code    errno
	message string
}

func failuref(code errno, format string, args ...any) *failure {
	return &failure{code, fmt.Sprintf(format, args...)}
}

func deviceFailure(err error) *failure {
	if err == nil {
		return nil
	}
	return &failure{errIO, err.Error()}
}

func (r *request) fail(f *failure) { r.failure.CompareAndSwap(nil, f) }
func (r *request) failed() bool    { return r.failure.Load() != nil }

// finishChunk tells whether the chunk was the last to finish.
func (r *request) finishChunk() bool { return r.unfinished.Add(-1) == 0 }

func parseRequest(b *[requestSize]byte) (*request, error) {
	if magic := be.Uint32(b[:]); magic != magicRequest {
		return nil, fmt.Errorf("a request has the magic %#x", magic)
	}
	r := &request{
		flags:   be.Uint16(b[4:]),
		command: be.Uint16(b[6:]),
		cookie:  be.Uint64(b[8:]),
		offset:  be.Uint64(b[16:]),
		length:  be.Uint32(b[24:]),
	}
	if r.command == cmdWrite && r.length > MaxRequest {
		// An error reply would mean receiving up to 4 GiB first.
		return nil, fmt.Errorf("a write has %d bytes; the limit is %d", r.length, MaxRequest)
	}
	return r, nil
}

// check returns why a request must not reach the device, or nil.
func (a *agreement) check(r *request) *failure {
	_, writable := a.export.Device.(Writer)
	writes := r.command == cmdWrite || r.command == cmdWriteZeroes
	if !writable && (writes || r.command == cmdTrim) {
		return failuref(errPerm, "the export is read-only")
	}
	var allowedFlags uint16
	switch r.command {
	case cmdRead:
		if r.length > MaxRequest {
			return failuref(errInvalid, "a read of %d bytes is over the limit of %d", r.length, MaxRequest)
		}
	case cmdWrite, cmdFlush:
	case cmdWriteZeroes:
		allowedFlags = cmdFlagNoHole // and ignored: provisioning is up to the Writer
	case cmdBlockStatus:
		allowedFlags = cmdFlagReqOne
		if len(a.contexts) == 0 {
			return failuref(errInvalid, "block status needs a metadata context; select one in the handshake")
		}
	default:
		return failuref(errInvalid, "command %d is not supported", r.command)
	}
	if r.flags&^allowedFlags != 0 {
		return failuref(errInvalid, "command %d does not take the flags %#x", r.command, r.flags&^allowedFlags)
	}
	if r.command == cmdFlush {
		return nil
	}
	return checkRange(a.export, r.offset, uint64(r.length), writes)
}

func checkRange(e *Export, offset, length uint64, writes bool) *failure {
	switch {
	case length == 0:
		return failuref(errInvalid, "the length is 0")
	case length > e.Size || offset > e.Size-length:
		code := errInvalid
		if writes {
			code = errNoSpace
		}
		return failuref(code, "%d bytes at offset %d pass the export's end at %d", length, offset, e.Size)
	case writes && (offset|length)%uint64(e.BlockSize) != 0:
		return failuref(errInvalid, "%d bytes at offset %d are not aligned to the block size, %d", length, offset, e.BlockSize)
	}
	return nil
}
