// Package units parses and prints sizes and times the way people write them.
package units

import (
	"fmt"
	"math/big"
	"strconv"
	"strings"
)

// Multiples of a byte.
const (
	KiB = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

const prefixes = "KMGTPE"

// ParseSize reads a number of bytes, such as "512", "4k", "1.5G", "1GiB" or
// "1 gb". Every prefix is a power of 1024, as in QEMU and fio. The result fits
// an int64; a fraction of a byte is dropped.
func ParseSize(s string) (uint64, error) {
	number, unit, ok := splitNumber(s)
	shift, known := unitShift(strings.ToUpper(unit))
	if !ok || !known || shift == 0 && !number.IsInt() {
		return 0, fmt.Errorf("%q is not a size: write one like 512, 4K, 1.5G or 2TiB", s)
	}
	n := new(big.Int).Lsh(number.Num(), shift)
	if !n.Quo(n, number.Denom()).IsInt64() {
		return 0, fmt.Errorf("size %q is too large: stay below 8 EiB", s)
	}
	return n.Uint64(), nil
}

func unitShift(unit string) (shift uint, ok bool) {
	switch unit {
	case "", "B", "BYTE", "BYTES":
		return 0, true
	}
	i := strings.IndexByte(prefixes, unit[0])
	switch unit[1:] {
	case "", "B", "I", "IB":
		return uint(10 * (i + 1)), i >= 0
	}
	return 0, false
}

// splitNumber cuts s into an unsigned decimal number and what follows it.
func splitNumber(s string) (number *big.Rat, unit string, ok bool) {
	s = strings.TrimSpace(s)
	unit = strings.TrimLeft(s, "0123456789.")
	number, ok = new(big.Rat).SetString(s[:len(s)-len(unit)])
	return number, strings.TrimSpace(unit), ok
}

// FormatSize prints a size to about three digits: "512 B", "4 KiB", "1.5 GiB".
func FormatSize(bytes uint64) string {
	v, i := scale(float64(bytes), 1024)
	if i == 0 {
		return threeDigits(v) + " B"
	}
	return threeDigits(v) + " " + prefixes[i-1:i] + "iB"
}

// FormatRate prints bytes per second: "1.5 GiB/s".
func FormatRate(bytesPerSecond float64) string {
	return FormatSize(uint64(max(bytesPerSecond, 0))) + "/s"
}

// FormatCount prints a count to about three digits: "950", "12.3k", "4.68M".
func FormatCount(n float64) string {
	v, i := scale(n, 1000)
	if i == 0 {
		return threeDigits(v)
	}
	return threeDigits(v) + "kMGTPE"[i-1:i]
}

// scale divides v by step until it no longer rounds to step or more.
func scale(v, step float64) (scaled float64, divisions int) {
	for v >= step-0.5 && divisions < len(prefixes) {
		v /= step
		divisions++
	}
	return v, divisions
}

func threeDigits(v float64) string {
	if v >= 99.95 {
		return strconv.FormatFloat(v, 'f', 0, 64)
	}
	if v < 0.005 {
		return "0"
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}

// Size is a number of bytes as a flag or a setting.
type Size uint64

// Set implements pflag.Value.
func (s *Size) Set(text string) error {
	n, err := ParseSize(text)
	if err == nil {
		*s = Size(n)
	}
	return err
}

// String is exact, so Set reads it back: "0", "1000", "4KiB", "1536MiB".
func (s Size) String() string {
	n, unit := uint64(s), ""
	for i := 0; n != 0 && n%1024 == 0; i++ {
		n, unit = n/1024, prefixes[i:i+1]+"iB"
	}
	return strconv.FormatUint(n, 10) + unit
}

// Type implements pflag.Value.
func (Size) Type() string { return "size" }
