package rdmaclient

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/rdma/verbs"
)

var errNoListKey = errors.New("the driver gives out none")

// testListKeys turns them on if they carry scattered bytes in every mode that may be used,
// and keep a peer out when and where they should.
func (t *tester) testListKeys() {
	err := t.listTest(Direct, (*listbed).exchange)
	for _, mode := range []Mode{ODP, ImplicitODP} {
		if result := t.verdict(mode).Result; err == nil && (result == Works || result == WholePages) {
			if err = t.listTest(mode, (*listbed).exchange); err != nil {
				err = fmt.Errorf("%w over %s memory: leave that out of --reg-modes", err, mode)
			}
		}
	}
	for _, refusal := range []func(*listbed) error{
		(*listbed).refusesRevokedKey, (*listbed).refusesEarlierKey, (*listbed).refusesWrongDirection, (*listbed).refusesPastTheEnd,
	} {
		if err == nil {
			err = t.listTest(Direct, refusal)
		}
	}
	switch {
	case errors.Is(err, errNoListKey) && !errors.Is(err, unix.ENOMEM):
		t.list = Verdict{Result: Unsupported, Detail: err.Error() + "; they need DEVX, and a kernel and firmware that can change a key's tag"}
	case err != nil:
		t.list = t.broken(err)
	default:
		t.list, t.lists = Verdict{Result: Works}, true
		t.listsRevokedRemotely = t.listTest(Direct, (*listbed).revokeRemotely) == nil
	}
}

// listbed is a testbed whose window is a list key.
type listbed struct {
	*testbed
	entries *[verbs.MaxListEntries]verbs.SGE
	spans   []span // of the key, in its order
	length  int
	upper   buffer // the subject's second half under an MR of its own, if it is pinned
}

func (t *tester) listTest(mode Mode, body func(*listbed) error) error {
	return t.withTestbed(mode, true, func(r *testbed) error {
		key, err := r.near.NewListKey()
		if err != nil {
			return fmt.Errorf("%w (%w)", errNoListKey, err)
		}
		r.windows, r.window = true, key.Window
		bed := &listbed{testbed: r, entries: key.Entries}
		if mode.pins() {
			// A guest's pieces lie in different chunks.
			bed.upper.mem = r.subject.mem[loopbackBytes/2:]
			if bed.upper.Region, err = t.dev.Register(bed.upper.mem, t.access()); err != nil {
				return err
			}
			defer t.dev.Deregister(bed.upper.Region) //nolint:errcheck // the test's result matters more
		}
		return body(bed)
	})
}

// wholePages are out of order, as a guest's are.
var wholePages = []span{{5 * page, page}, {0, 2 * page}, {3 * page, page}}

// fullList has as many spans as a key takes, backwards, with odd starts and lengths.
func fullList() (spans []span) {
	const stride = loopbackBytes / verbs.MaxListEntries
	for i := verbs.MaxListEntries - 1; i >= 0; i-- {
		spans = append(spans, span{i*stride + i%7, 1 + i*97%(stride-7)})
	}
	return spans
}

func (r *listbed) configure(spans []span, toTarget bool) error {
	r.spans, r.length = spans, 0
	for i, s := range spans {
		r.entries[i] = r.subject.sge(r.subject.mem[s.offset:][:s.length])
		if r.upper.mem != nil && s.offset >= loopbackBytes/2 {
			r.entries[i].Key = r.upper.LocalKey
		}
		r.length += s.length
	}
	r.window.Rotate()
	return r.run(r.near, verbs.SendWR{Op: verbs.OpConfigure, Window: r.window.Handle, Key: r.window.Key, Count: uint8(len(spans)), Access: listAccess(toTarget)})
}

// transfer is the far end's read or write of a range of the key, at the same offset of its own buffer.
func (r *listbed) transfer(op verbs.Op, s span) verbs.SendWR {
	w := r.testbed.transfer(op, s)
	w.Addr = uint64(s.offset)
	return w
}

// exchange moves both kinds of list in both directions, and checks every byte of the destination.
func (r *listbed) exchange() error {
	for _, spans := range [][]span{wholePages, fullList()} {
		for _, op := range []verbs.Op{verbs.OpWrite, verbs.OpRead} {
			near, far := r.scramble()
			wantNear, wantFar, at := bytes.Clone(near), bytes.Clone(far), 0
			for _, s := range spans {
				if op == verbs.OpWrite {
					at += copy(wantNear[s.offset:][:s.length], far[at:])
				} else {
					at += copy(wantFar[at:], near[s.offset:][:s.length])
				}
			}
			err := r.configure(spans, op == verbs.OpRead)
			if err == nil {
				// In two parts, as a target with small buffers does it.
				cut := r.length/2 + 1
				_, err = r.answer(verbs.OpSend, r.transfer(op, span{0, cut}), r.transfer(op, span{cut, r.length - cut}))
			}
			if err == nil {
				err = r.revoke()
			}
			if err != nil {
				return err
			}
			if !bytes.Equal(near, wantNear) || !bytes.Equal(far, wantFar) {
				return wrongResult(fmt.Sprintf("%d pieces under a list key came out wrong", len(spans)))
			}
		}
	}
	return nil
}

func (r *listbed) write() verbs.SendWR { return r.transfer(verbs.OpWrite, span{0, page}) }

func (r *listbed) refusesRevokedKey() error {
	if err := cmp.Or(r.configure(wholePages, false), r.revoke()); err != nil {
		return err
	}
	return r.refusesWrite(r.write(), "a revoked list key still let the peer write")
}

func (r *listbed) refusesEarlierKey() error {
	err := cmp.Or(r.configure(wholePages, false), r.revoke())
	late := r.write()
	if err = cmp.Or(err, r.configure(wholePages, false)); err != nil {
		return err
	}
	return r.refusesWrite(late, "the list key of an earlier command let the peer write")
}

func (r *listbed) refusesWrongDirection() error {
	if err := r.configure(wholePages, true); err != nil {
		return err
	}
	return r.refusesWrite(r.write(), "a list key for reading let the peer write")
}

func (r *listbed) refusesPastTheEnd() error {
	if err := r.configure(wholePages, false); err != nil {
		return err
	}
	return r.refusesWrite(r.transfer(verbs.OpWrite, span{r.length, 512}), "a list key let the peer write past its end")
}

// revokeRemotely has the far end revoke the key, which must be reported and must hold.
func (r *listbed) revokeRemotely() error {
	if err := r.configure(wholePages, false); err != nil {
		return err
	}
	done, err := r.answer(verbs.OpSendInvalidate)
	if err != nil || done.Flags&verbs.FlagInvalidated == 0 || done.Invalidated != r.window.Key {
		return cmp.Or[error](err, wrongResult("not reported"))
	}
	return r.refusesWrite(r.write(), "not revoked")
}
