package units

import (
	"fmt"
	"math/big"
	"strings"
	"time"
)

const day = 24 * time.Hour

var timeUnits = map[string]time.Duration{
	"":   time.Second,
	"ns": time.Nanosecond, "nsec": time.Nanosecond,
	"us": time.Microsecond, "µs": time.Microsecond, "μs": time.Microsecond, "usec": time.Microsecond,
	"ms": time.Millisecond, "msec": time.Millisecond,
	"s": time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hour": time.Hour, "hours": time.Hour,
	"d": day, "day": day, "days": day,
}

// ParseDuration reads a time that is not negative, such as "500ms", "2 min" or
// "1m30s". A bare number is seconds, as in nvme-cli.
func ParseDuration(s string) (time.Duration, error) {
	text := strings.ToLower(strings.TrimSpace(s))
	number, name, ok := splitNumber(text)
	if unit, known := timeUnits[name]; ok && known {
		n := new(big.Int).Mul(number.Num(), big.NewInt(int64(unit)))
		if !n.Quo(n, number.Denom()).IsInt64() {
			return 0, fmt.Errorf("time %q is too long: stay below 292 years", s)
		}
		return time.Duration(n.Int64()), nil
	}
	if d, err := time.ParseDuration(strings.ReplaceAll(text, " ", "")); ok && err == nil && !strings.ContainsAny(name[:1], "0123456789.") {
		return d, nil
	}
	return 0, fmt.Errorf("%q is not a time: write one like 30 (seconds), 500ms or 1m30s", s)
}

// FormatDuration prints a time to about three digits: "850 ns", "12.3 µs",
// "1.5 s", "2m05s", "3h20m", "4d07h".
func FormatDuration(d time.Duration) string {
	if d < 0 {
		return "-" + FormatDuration(-max(d, -1<<63+1))
	}
	switch r := d.Round(time.Second); {
	case d == 0:
		return "0 s"
	case r < time.Minute:
		v, i := scale(float64(d), 1000)
		return threeDigits(v) + " " + [...]string{"ns", "µs", "ms", "s"}[i]
	case r < time.Hour:
		return fmt.Sprintf("%dm%02ds", r/time.Minute, r%time.Minute/time.Second)
	case r < day:
		return fmt.Sprintf("%dh%02dm", r/time.Hour, r%time.Hour/time.Minute)
	default:
		return fmt.Sprintf("%dd%02dh", r/day, r%day/time.Hour)
	}
}

// Duration is a time as a flag or a setting.
type Duration time.Duration

// Set implements pflag.Value.
func (d *Duration) Set(text string) error {
	v, err := ParseDuration(text)
	if err == nil {
		*d = Duration(v)
	}
	return err
}

// String is exact, so Set reads it back.
func (d Duration) String() string {
	if d == 0 {
		return "0" // which pflag leaves out of the help as a default
	}
	return time.Duration(d).String()
}

// Type implements pflag.Value.
func (Duration) Type() string { return "time" }
