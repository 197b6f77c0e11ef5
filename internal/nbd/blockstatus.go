package nbd

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

const (
	contextAllocation = "base:allocation"
	contextBitmap     = "qemu:dirty-bitmap:"

	// maxRuns bounds the work and the reply for one context of one request. The client
	// asks again for the rest.
	maxRuns = 8192
)

// metaContext is one kind of status that an export's bytes have.
type metaContext struct {
	name string
	run  func(offset, length uint64) (run uint64, state uint32, err error)
}

func allocationContext(d Device) metaContext {
	return metaContext{contextAllocation, func(offset, length uint64) (uint64, uint32, error) {
		run, hole, err := d.Allocation(offset, length)
		if hole {
			return run, stateHole | stateZero, err
		}
		return run, 0, err
	}}
}

func bitmapContext(name string, b Bitmap) metaContext {
	return metaContext{contextBitmap + name, func(offset, length uint64) (uint64, uint32, error) {
		run, dirty := b.Run(offset, length)
		if dirty {
			return run, stateDirty, nil
		}
		return run, 0, nil
	}}
}

// matchContexts returns the contexts that the queries name. A listing also matches by
// prefix, and matches all if it has no query.
func matchContexts(e *Export, queries []string, listing bool) []metaContext {
	contexts := []metaContext{allocationContext(e.Device)}
	for _, name := range slices.Sorted(maps.Keys(e.Bitmaps)) {
		contexts = append(contexts, bitmapContext(name, e.Bitmaps[name]))
	}
	if listing && len(queries) == 0 {
		return contexts
	}
	return slices.DeleteFunc(contexts, func(c metaContext) bool {
		return !slices.ContainsFunc(queries, func(query string) bool {
			isPrefix := query == "base:" || query == "qemu:" || query == contextBitmap
			return query == c.name || listing && isPrefix && strings.HasPrefix(c.name, query)
		})
	})
}

// appendExtents describes at least the start of a request's range, and nothing past its
// end, which is why a length fits 32 bits.
func (c metaContext) appendExtents(b []byte, r *request) ([]byte, error) {
	offset, end := r.offset, r.offset+uint64(r.length)
	var length, state uint32
	for runs := 0; offset < end && runs < maxRuns; runs++ {
		run, runState, err := c.run(offset, end-offset)
		if err != nil {
			return nil, err
		}
		if run == 0 {
			return nil, fmt.Errorf("%s has an empty extent at offset %d", c.name, offset)
		}
		if length > 0 && runState != state {
			if r.flags&cmdFlagReqOne != 0 {
				break
			}
			b, length = be.AppendUint32(be.AppendUint32(b, length), state), 0
		}
		run = min(run, end-offset)
		offset, length, state = offset+run, length+uint32(run), runState
	}
	return be.AppendUint32(be.AppendUint32(b, length), state), nil
}

func (t *transmission) blockStatus(r *request) error {
	for id, c := range t.contexts {
		payload, err := c.appendExtents(be.AppendUint32(nil, uint32(id)), r)
		if err != nil {
			return t.reply(r, deviceFailure(err))
		}
		t.out.Lock()
		header := appendChunkHeader(t.out.header(), r.cookie, replyTypeBlockStatus, id == len(t.contexts)-1, len(payload))
		err = t.out.send(header, payload)
		t.out.Unlock()
		if err != nil {
			return err
		}
	}
	return nil
}
