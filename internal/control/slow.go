package control

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
)

// StuckTime makes an open request a problem.
const StuckTime = 10 * time.Second

// Two of the values of [Oldest.Cause]. The others come from the NVMe host.
const (
	CauseTarget = "target"
	CauseLimit  = "limit"
)

// causeTexts ends the sentence about a stuck request.
var causeTexts = map[string]string{
	CauseTarget: "storage has not answered it; check the target's disks",
	CauseLimit:  "a limit holds it back; raise that with 'vhost-blk-rdma set'",
	"refused":   "the target keeps refusing it; check the target's log",
	"space":     "it waits for space on the target",
	"fence":     "it waits for a fence, because an older write to its blocks may still land",
	"credit":    "the target's queue is full; check the target's disks, or raise --queue-size",
	"path":      "it waits for a usable path",
	"owner":     "it waits until this VM has the volume",
}

var causes = slices.Sorted(maps.Keys(causeTexts))

// Oldest is the request that has been open longest.
type Oldest struct {
	Seconds float64 `json:"seconds" doc:"Its age, or 0 below a second"`
	Stuck   bool    `json:"stuck" doc:"Whether it is 10 s old"`
	Cause   string  `json:"cause" doc:"What it waits for: target (or file), refused (a temporary error), space, credit, fence, path, owner or limit"`
	Detail  string  `json:"detail" doc:"The path that has it, or the error that it was refused with"`
}

// SetOldest takes the age of the oldest request. The counters must be set, and Oldest must
// be the oldest that the NVMe host has, if there is one.
func (s *Status) SetOldest(age time.Duration) {
	below := s.Oldest
	if age < time.Second {
		s.Oldest = Oldest{}
		return
	}
	s.Oldest = Oldest{Seconds: age.Seconds(), Stuck: age >= StuckTime, Cause: cmp.Or(below.Cause, CauseTarget), Detail: below.Detail}
	// A file does not say how old its requests are, but one that hangs collects them.
	storageWaits := below.Seconds >= age.Seconds()/2 || len(s.Paths) == 0 && s.InFlight > 2*s.ThrottledNow
	if s.ThrottledNow > 0 && !storageWaits {
		s.Oldest.Cause, s.Oldest.Detail = CauseLimit, ""
	}
}

func (o Oldest) describe() string {
	text := fmt.Sprintf("a request has been stuck for %s: %s", seconds(o.Seconds), cmp.Or(causeTexts[o.Cause], o.Cause))
	if o.Detail != "" {
		text += " (" + o.Detail + ")"
	}
	return text
}

// LastError is the last log line that had an error.
type LastError struct {
	UnixSeconds float64 `json:"unix_seconds" doc:"When it happened; 0 if there has been none"`
	Message     string  `json:"message" doc:"What failed, and why"`
}

// NewLastError returns the zero value for an empty message.
func NewLastError(at time.Time, message string) LastError {
	if message == "" {
		return LastError{}
	}
	return LastError{unixSeconds(at), message}
}

// Time is when it happened.
func (e LastError) Time() time.Time { return fromUnixSeconds(e.UnixSeconds) }

// Describe returns "" if there has been no error.
func (e LastError) Describe(now time.Time) string {
	if e.Message == "" {
		return ""
	}
	return describeTime(e.Time(), now) + ": " + e.Message
}

func unixSeconds(t time.Time) float64     { return float64(t.UnixMilli()) / 1000 }
func fromUnixSeconds(s float64) time.Time { return time.UnixMilli(int64(s*1000 + 0.5)) }

func describeTime(t, now time.Time) string {
	layout := time.TimeOnly
	if now.Sub(t) > 12*time.Hour {
		layout = time.DateTime
	}
	return fmt.Sprintf("%s (%s ago)", t.Format(layout), units.FormatDuration(max(now.Sub(t), time.Second).Round(time.Second)))
}

// Incident is the slowest of the requests that, within 10 s, were slow for one reason or
// failed with one error.
type Incident struct {
	UnixSeconds float64 `json:"unix_seconds" doc:"When it ended"`
	Requests    uint64  `json:"requests" doc:"Requests like it within 10 s, of which it was the slowest"`
	Op          string  `json:"op" doc:"Its operation"`
	Offset      uint64  `json:"offset" doc:"Its start in bytes"`
	Length      uint64  `json:"length" doc:"Its length in bytes"`
	Error       string  `json:"error" doc:"Why it failed, if it did"`
	Seconds     float64 `json:"seconds" doc:"Its latency, which the next five add up to"`

	LimitSeconds  float64 `json:"limit_seconds" doc:"Time that a limit held it back"`
	FenceSeconds  float64 `json:"fence_seconds" doc:"Time behind a fence"`
	CreditSeconds float64 `json:"credit_seconds" doc:"Time that it waited for room in the target's queue"`
	PathSeconds   float64 `json:"path_seconds" doc:"Time with no usable path, or without the volume"`
	TargetSeconds float64 `json:"target_seconds" doc:"The rest: time with the target or the file, retries included"`
}

// SetIncidents takes what [meter.Layer.Incidents] returns.
func (s *Status) SetIncidents(latest []meter.Incident, slow uint64) {
	s.SlowRequests = slow
	for _, i := range latest {
		wait := func(kind block.Wait) float64 { return i.Waits.Of(kind).Seconds() }
		each := Incident{
			UnixSeconds: unixSeconds(i.Ended), Requests: i.Requests, Op: i.Op.String(), Offset: i.Offset, Length: i.Length, Seconds: i.Took.Seconds(),
			LimitSeconds: wait(block.WaitLimit), FenceSeconds: wait(block.WaitFence), CreditSeconds: wait(block.WaitCredit),
			PathSeconds: wait(block.WaitPath), TargetSeconds: i.Storage().Seconds(),
		}
		if i.Err != nil {
			each.Error = i.Err.Error()
		}
		s.Incidents = append(s.Incidents, each)
	}
}

// describeIncidents has the slowest, and then the latest few.
func (s *Status) describeIncidents(now time.Time) (lines []string) {
	const latest = 3
	if len(s.Incidents) == 0 {
		return nil
	}
	slowest := slices.MaxFunc(s.Incidents, func(a, b Incident) int { return cmp.Compare(a.Seconds, b.Seconds) })
	lines = append(lines, slowest.describe(now))
	for _, i := range slices.Backward(s.Incidents[max(len(s.Incidents)-latest, 0):]) {
		if i != slowest {
			lines = append(lines, i.describe(now))
		}
	}
	return lines
}

func (i Incident) describe(now time.Time) string {
	type share struct {
		name    string
		seconds float64
	}
	shares := []share{{"target", i.TargetSeconds}, {"limit", i.LimitSeconds}, {"fence", i.FenceSeconds}, {"credit", i.CreditSeconds}, {"no path", i.PathSeconds}}
	slices.SortStableFunc(shares, func(a, b share) int { return cmp.Compare(b.seconds, a.seconds) })
	var parts []string
	for _, each := range shares {
		if each.seconds >= i.Seconds/100 {
			parts = append(parts, each.name+" "+seconds(each.seconds))
		}
	}
	text := fmt.Sprintf("%s: a %s took %s: %s", describeTime(fromUnixSeconds(i.UnixSeconds), now), i.Op, seconds(i.Seconds), strings.Join(parts, ", "))
	if i.Error != "" {
		text += "; it failed: " + i.Error
	}
	if i.Requests > 1 {
		text += fmt.Sprintf("; %s more like it", units.FormatCount(float64(i.Requests-1)))
	}
	return text
}
