package throttle

import (
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// slack is the credit that every limit may save up. Workers sleep in whole
// milliseconds and wake late on a busy host; without it they would fall short.
const slack = 40 * time.Millisecond

// bucket is a token bucket that may go into debt, so that a request of any size
// passes, and those after it pay. The zero value has no limit.
type bucket struct {
	rate  float64 // per second
	depth float64 // the most that may have been spent before a request waits
	spent float64
	at    time.Duration // when spent was right
}

// take spends cost, and returns when the request may go.
func (b *bucket) take(now time.Duration, cost float64) time.Duration {
	if b.rate == 0 || cost == 0 {
		return 0
	}
	// Workers read the clock before they lock, so now may lie a little behind.
	if now > b.at {
		b.spent = max(b.spent-b.rate*(now-b.at).Seconds(), 0)
		b.at = now
	}
	debt := b.spent - b.depth
	b.spent += cost
	if debt <= 0 {
		return 0
	}
	const longest = 1e9 // seconds; keeps the sum within a Duration
	return b.at + time.Duration(min(debt/b.rate, longest)*float64(time.Second))
}

// gate enforces one limit: the rate on average, and the burst rate at all times.
type gate struct{ average, peak bucket }

func newGate(l Limit) gate {
	rate, burst := float64(l.Rate), float64(l.Burst)
	return gate{
		average: bucket{rate: rate, depth: rate*slack.Seconds() + max(burst-rate, 0)*l.BurstSeconds},
		peak:    bucket{rate: burst, depth: burst * slack.Seconds()},
	}
}

func (g *gate) take(now time.Duration, cost float64) time.Duration {
	return max(g.average.take(now, cost), g.peak.take(now, cost))
}

type gates [Kinds]gate

// take charges r to every limit that covers it, and returns when it may go.
// Discards and zeroing count as writes that carry no bytes.
func (g *gates) take(now time.Duration, r *block.Request) time.Duration {
	iops, bandwidth := ReadIOPS, ReadBandwidth
	if r.Op.Modifies() {
		iops, bandwidth = WriteIOPS, WriteBandwidth
	}
	due := max(g[IOPS].take(now, 1), g[iops].take(now, 1))
	if r.Op == block.OpRead || r.Op == block.OpWrite {
		due = max(due, g[Bandwidth].take(now, float64(r.Length)), g[bandwidth].take(now, float64(r.Length)))
	}
	return due
}
