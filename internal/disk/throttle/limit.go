package throttle

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

// Kind is what a limit counts.
type Kind int

// The kinds. A request must pass the limit of its direction and the common one.
const (
	IOPS Kind = iota
	ReadIOPS
	WriteIOPS
	Bandwidth
	ReadBandwidth
	WriteBandwidth
	Kinds // their number
)

// String is the name of the kind's flag.
func (k Kind) String() string {
	return [...]string{"iops", "read-iops", "write-iops", "bandwidth", "read-bandwidth", "write-bandwidth"}[k]
}

// IsKind tells whether a flag's name is that of a kind.
func IsKind(name string) bool { return new(Limits).Set(name, "off") == nil }

// Limit is a rate in requests or bytes per second. The zero value is no limit.
type Limit struct {
	Rate         uint64  `json:"rate" doc:"Requests or bytes per second"`
	Burst        uint64  `json:"burst,omitempty" doc:"The higher rate that saved credit allows"`
	BurstSeconds float64 `json:"burst_seconds,omitempty" doc:"How long full credit lasts at that rate"`
}

// Limits has one limit of each kind.
type Limits [Kinds]Limit

// Set parses text as the limit of the named kind.
func (l *Limits) Set(name, text string) (err error) {
	for kind := range Kinds {
		if kind.String() == name {
			l[kind], err = kind.Parse(text)
			return err
		}
	}
	return errors.New("there is no such limit")
}

const (
	// minBandwidth keeps a forgotten unit from stopping the disk.
	minBandwidth = 4 * units.KiB
	maxIOPS      = 1e12
	maxBurstTime = 24 * time.Hour
)

// Parse reads "RATE[,burst=RATE[,for=TIME]]". A burst lasts a second unless told
// otherwise. "0", "off", "none" and "unlimited" are no limit.
func (k Kind) Parse(text string) (Limit, error) {
	parts := strings.Split(strings.ToLower(text), ",")
	var l Limit
	var err error
	if l.Rate, err = k.parseRate(parts[0]); err != nil {
		return Limit{}, err
	}
	for _, part := range parts[1:] {
		switch key, value, _ := strings.Cut(part, "="); strings.TrimSpace(key) {
		case "burst":
			l.Burst, err = k.parseRate(value)
		case "for":
			l.BurstSeconds, err = parseBurstTime(value)
		default:
			err = fmt.Errorf("%q is not part of a limit: write RATE[,burst=RATE[,for=TIME]], with no comma in a number", strings.TrimSpace(part))
		}
		if err != nil {
			return Limit{}, err
		}
	}
	switch {
	case l.Burst == 0 && l.BurstSeconds == 0:
		return l, nil
	case l.Rate == 0 || l.Burst <= l.Rate:
		return Limit{}, errors.New("a burst needs a rate, and burst=RATE above it")
	case l.BurstSeconds == 0:
		l.BurstSeconds = 1
	}
	return l, nil
}

func parseBurstTime(text string) (float64, error) {
	d, err := units.ParseDuration(text)
	if err == nil && (d <= 0 || d > maxBurstTime) {
		err = errors.New("a burst lasts more than no time, and at most 24h")
	}
	return d.Seconds(), err
}

func (k Kind) parseRate(text string) (uint64, error) {
	text = strings.TrimSpace(text)
	if text == "off" || text == "none" || text == "unlimited" {
		return 0, nil
	}
	text = strings.TrimSpace(strings.TrimSuffix(text, "/s"))
	if k < Bandwidth {
		return parseCount(text)
	}
	n, err := units.ParseSize(text)
	if err == nil && n != 0 && n < minBandwidth {
		err = fmt.Errorf("%d bytes per second would stop the disk: give 4K or more, with a unit, such as 100M", n)
	}
	return n, err
}

func parseCount(text string) (uint64, error) {
	number, scale := strings.TrimSuffix(text, "iops"), 1.0
	number = strings.TrimSpace(number)
	if rest, ok := strings.CutSuffix(number, "k"); ok {
		number, scale = rest, 1e3
	} else if rest, ok := strings.CutSuffix(number, "m"); ok {
		number, scale = rest, 1e6
	}
	v, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	// "1.000" is a thousand in much of the world, so a point needs a suffix.
	if v *= scale; err != nil || scale == 1 && strings.Contains(number, ".") || !(v == 0 || v >= 1 && v <= maxIOPS) {
		return 0, fmt.Errorf("%q is not a number of requests per second: write one like 500 or 2.5k, or off", text)
	}
	return uint64(math.Round(v)), nil
}

// Format prints l so that Parse reads it back.
func (k Kind) Format(l Limit) string {
	rate := func(n uint64) string {
		if k < Bandwidth {
			return strconv.FormatUint(n, 10)
		}
		return units.Size(n).String()
	}
	switch {
	case l.Rate == 0:
		return "off"
	case l.Burst == 0:
		return rate(l.Rate)
	}
	return fmt.Sprintf("%s,burst=%s,for=%ss", rate(l.Rate), rate(l.Burst), strconv.FormatFloat(l.BurstSeconds, 'f', -1, 64))
}
