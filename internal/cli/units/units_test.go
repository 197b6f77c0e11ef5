package units

import (
	"math/rand/v2"
	"testing"
	"time"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]uint64{
		"0": 0, "512": 512, "0512": 512, "512B": 512, "512 bytes": 512, "4k": 4096, "4Ki": 4096, " 1 gb\r\n": GiB,
		"1G": GiB, "1GiB": GiB, "1.5G": 3 * GiB / 2, ".5m": MiB / 2, "2T": 2 * TiB, "7E": 7 << 60, "1.1k": 1126,
		"9223372036854775807": 1<<63 - 1,
	} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("ParseSize(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", " ", "G", "-1", "1.5", "1..5G", ".", "1X", "1GG", "1 0", "1e3", "1,5G", "0x10", "8E", "1iB", "99999999999999999999"} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("ParseSize(%q) = %d, want an error", text, got)
		}
	}
}

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0": 0, "30": 30 * time.Second, "0.25": 250 * time.Millisecond, "500ms": 500 * time.Millisecond,
		" 500 MS\r\n": 500 * time.Millisecond, "50us": 50 * time.Microsecond, "50µs": 50 * time.Microsecond,
		"2 min": 2 * time.Minute, "1m30s": 90 * time.Second, "1h 30m": 90 * time.Minute, "1d": day,
	} {
		if got, err := ParseDuration(text); got != want || err != nil {
			t.Errorf("ParseDuration(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "s", "-1", "-1s", "1x", "1 0s", "1m30", "soon", "1e3", "99999999999"} {
		if got, err := ParseDuration(text); err == nil {
			t.Errorf("ParseDuration(%q) = %v, want an error", text, got)
		}
	}
}

func TestFormat(t *testing.T) {
	for _, c := range [][2]string{
		{FormatSize(0), "0 B"}, {FormatSize(1023), "1023 B"}, {FormatSize(4096), "4 KiB"},
		{FormatSize(MiB - 1), "1 MiB"}, {FormatSize(3 * GiB / 2), "1.5 GiB"}, {FormatSize(1<<64 - 1), "16 EiB"},
		{FormatRate(200 * MiB), "200 MiB/s"},
		{FormatCount(950), "950"}, {FormatCount(999.7), "1k"}, {FormatCount(12345), "12.3k"}, {FormatCount(4.68e6), "4.68M"},
		{FormatDuration(0), "0 s"}, {FormatDuration(850), "850 ns"}, {FormatDuration(12345), "12.3 µs"},
		{FormatDuration(-1500 * time.Millisecond), "-1.5 s"}, {FormatDuration(125 * time.Second), "2m05s"},
		{FormatDuration(200 * time.Minute), "3h20m"}, {FormatDuration(103 * time.Hour), "4d07h"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}

func TestFlagsReadBackWhatTheyPrint(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		n := rng.Uint64() >> rng.IntN(64) << rng.IntN(40) >> 1
		var s Size
		if err := s.Set(Size(n).String()); err != nil || s != Size(n) {
			t.Fatalf("size %d came back as %d, %v", n, s, err)
		}
		var d Duration
		if err := d.Set(Duration(n).String()); err != nil || d != Duration(n) {
			t.Fatalf("time %d came back as %d, %v", n, d, err)
		}
	}
}
