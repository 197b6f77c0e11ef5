package dhchap

import (
	"crypto/rand"
	"math/big"
	"sync"
)

// group is a finite-field Diffie-Hellman group with generator 2.
type group struct {
	bytes int
	prime func() *big.Int
}

// groups are those of RFC 7919, by their identifier. Group 0 exchanges no key.
var groups = [...]group{
	1: ffdhe(2048, 560316),
	2: ffdhe(3072, 2625351),
	3: ffdhe(4096, 5736041),
	4: ffdhe(6144, 15705020),
	5: ffdhe(8192, 10965728),
}

// ffdhe derives a prime as RFC 7919 defines it:
//
//	2^bits - 2^(bits-64) + (floor(2^(bits-130) * e) + offset) * 2^64 - 1
func ffdhe(bits uint, offset int64) group {
	return group{int(bits / 8), sync.OnceValue(func() *big.Int {
		// e is the sum of 1/k!. The guard bits absorb each term's rounding.
		const guard = 64
		p := new(big.Int)
		for k, term := int64(1), power(bits-130+guard); term.Sign() > 0; k++ {
			p.Add(p, term)
			term.Quo(term, big.NewInt(k))
		}
		p.Rsh(p, guard).Add(p, big.NewInt(offset)).Lsh(p, 64)
		return p.Add(p, power(bits)).Sub(p, power(bits-64)).Sub(p, power(0))
	})}
}

func power(n uint) *big.Int { return new(big.Int).Lsh(big.NewInt(1), n) }

// exponentBytes exceeds the 400 bits that RFC 7919 asks of its largest group.
const exponentBytes = 64

// exchange answers the peer's public value with ours and the shared secret. It
// refuses a value that would make the secret guessable.
//
// math/big does not run in constant time, which is why no exponent is used for
// more than one exchange.
func (g group) exchange(peer []byte) (public, shared []byte, ok bool) {
	p, y := g.prime(), new(big.Int).SetBytes(peer)
	if y.Cmp(power(0)) <= 0 || y.Cmp(new(big.Int).Sub(p, power(0))) >= 0 {
		return nil, nil, false
	}
	x := new(big.Int).SetBytes(random(exponentBytes))
	x.SetBit(x, 8*exponentBytes-1, 1)
	raise := func(base *big.Int) []byte { return new(big.Int).Exp(base, x, p).FillBytes(make([]byte, g.bytes)) }
	return raise(big.NewInt(2)), raise(y), true
}

func random(n int) []byte {
	b := make([]byte, n)
	rand.Read(b)
	return b
}
