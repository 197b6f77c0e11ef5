package nvme

// pageBytes is the unit of a [Piece] that takes whole pages only.
const pageBytes = 4096

// planner turns a request's pieces into commands. It is a pure function of its
// limits, and allocates nothing.
type planner struct {
	Limits
	blockBytes    int // a power of two
	transferBytes int // the most in any command; at least one block
}

// cursor is the part of a request that has no command yet.
type cursor struct {
	pieces []Piece
	skip   int // bytes of pieces[0] that are behind us
	left   int // a multiple of the block size
}

func (c *cursor) advance(n int) {
	c.left -= n
	c.skip += n
	for len(c.pieces) > 0 && c.skip >= len(c.pieces[0].Data) {
		c.skip -= len(c.pieces[0].Data)
		c.pieces = c.pieces[1:]
	}
}

// take appends the next n bytes to dst.
func (c *cursor) take(dst []Piece, n int) []Piece {
	for i, skip := 0, c.skip; n > 0; i, skip = i+1, 0 {
		// Field by field: a plain assignment would read fresh fields in wider loads,
		// which wait until those have reached the cache.
		dst = append(dst, Piece{})
		from, to := &c.pieces[i], &dst[len(dst)-1]
		to.Data, to.Addr = from.Data[skip:min(len(from.Data), skip+n)], from.Addr+uint64(skip)
		to.Key, to.Copy, to.WholePages = from.Key, from.Copy, from.WholePages
		n -= len(to.Data)
	}
	return dst
}

// join appends src to dst, making one piece of neighbours that a NIC reaches as one.
func join(dst, src []Piece) []Piece {
	for _, p := range src {
		if n := len(dst); n > 0 && continues(&dst[n-1], &p) {
			last := &dst[n-1]
			last.Data = last.Data[:len(last.Data)+len(p.Data)]
		} else {
			dst = append(dst, p)
		}
	}
	return dst
}

func continues(a, b *Piece) bool {
	n := len(a.Data)
	return a.Addr+uint64(n) == b.Addr && a.Key == b.Key && a.Copy == b.Copy && a.WholePages == b.WholePages &&
		cap(a.Data)-n >= len(b.Data) && &a.Data[:n+1][n] == &b.Data[0]
}

// step is one command's share of a request.
type step struct {
	transfer Transfer
	length   int
	reason   CopyReason // of a Copy
}

// next plans the command at c, which has bytes left.
func (p *planner) next(c *cursor, toTarget bool) step {
	best := p.inPlace(c, toTarget)
	surcharge := p.surcharge(c, best)
	if best.length-surcharge >= p.worthACommand() || best.length == c.left && best.length >= surcharge {
		return best
	}
	copied := p.copied(c, toTarget)
	if copied.length <= best.length && best.length >= surcharge {
		return best
	}
	if copied.reason == NoCopy {
		copied.reason = CopyUnaligned
		if best.length > 0 {
			copied.reason = CopyCheaper
		}
	}
	return copied
}

// surcharge is what a step's further descriptors cost, in bytes copied.
func (p *planner) surcharge(c *cursor, s step) (cost int) {
	if p.DescriptorCost == 0 || s.transfer != Direct {
		return 0
	}
	for i, reached := 1, len(c.pieces[0].Data)-c.skip; reached < s.length; i++ {
		reached += len(c.pieces[i].Data)
		cost += p.DescriptorCost
	}
	return cost
}

// worthACommand is the least that is better moved in place than as part of a copy.
func (p *planner) worthACommand() int {
	return max(min(p.CopyBelow, p.transferBytes), p.blockBytes)
}

// inPlace is the longest command that needs no copy. Its length may be zero. The
// capsule wins a tie, since it saves the target a round trip.
func (p *planner) inPlace(c *cursor, toTarget bool) step {
	limit := min(c.left, p.transferBytes)
	var capsule int
	if toTarget && p.CapsuleBytes > 0 {
		if capsule = p.reach(c, p.CapsuleParts, min(limit, p.CapsuleBytes), false); capsule == limit {
			return step{transfer: Capsule, length: capsule}
		}
	}
	if p.DirectBytes > 0 {
		limit = min(limit, p.DirectBytes)
	}
	if direct := p.reach(c, p.Descriptors, limit, true); direct > capsule {
		return step{transfer: Direct, length: direct}
	}
	return step{transfer: Capsule, length: capsule}
}

// reach is the most whole blocks, in bytes, that so many pieces can address.
func (p *planner) reach(c *cursor, parts, limit int, pagesToo bool) (best int) {
	total, skip := 0, c.skip
	for i := range c.pieces[:min(parts, len(c.pieces))] {
		piece := &c.pieces[i]
		if piece.Copy != NoCopy || piece.WholePages && (!pagesToo || (piece.Addr+uint64(skip))%pageBytes != 0) {
			break
		}
		n := min(len(piece.Data)-skip, limit-total)
		cut := n - (total+n)&(p.blockBytes-1)
		if piece.WholePages {
			// Blocks and pages are powers of two, so the cut is on a page
			// boundary either within one page of here, or nowhere.
			if cut -= max(cut, 0) % pageBytes; (total+cut)&(p.blockBytes-1) != 0 {
				cut = 0
			}
		}
		if cut > 0 {
			best = total + cut
		}
		if total += n; total == limit || piece.WholePages && n%pageBytes != 0 {
			break
		}
		skip = 0
	}
	return best
}

// copied runs from c up to the first block that is worth a command in place.
func (p *planner) copied(c *cursor, toTarget bool) step {
	s := step{transfer: Copy}
	limit := min(c.left, p.transferBytes, p.CopyBytes) &^ (p.blockBytes - 1)
	for at := *c; s.length < limit; {
		if s.length > 0 {
			if next := p.inPlace(&at, toTarget); next.length-p.surcharge(&at, next) >= p.worthACommand() {
				break
			}
		}
		n := p.blockBytes
		if piece := &at.pieces[0]; piece.Copy != NoCopy || !piece.WholePages {
			n = max(n, min(len(piece.Data)-at.skip, limit-s.length)&^(p.blockBytes-1))
		}
		s.length += n
		at.advance(n)
	}
	for i, seen := 0, -c.skip; seen < s.length && s.reason == NoCopy; i++ {
		s.reason = c.pieces[i].Copy
		seen += len(c.pieces[i].Data)
	}
	return s
}
