package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// samples are in the order of their rounds.
type samples []sample

func (all samples) where(match func(sample) bool) samples {
	return slices.DeleteFunc(slices.Clone(all), func(s sample) bool { return !match(s) })
}

func (all samples) part(name string) samples {
	return all.where(func(s sample) bool { return s.Part == name })
}

// split groups samples by a key, in the order of first appearance.
func (all samples) split(key func(sample) string) (groups []samples) {
	for _, s := range all {
		i := slices.IndexFunc(groups, func(g samples) bool { return key(g[0]) == key(s) })
		if i < 0 {
			i, groups = len(groups), append(groups, nil)
		}
		groups[i] = append(groups[i], s)
	}
	return groups
}

func (all samples) rows() []samples     { return all.split(func(s sample) string { return s.Row }) }
func (all samples) backends() []samples { return all.split(func(s sample) string { return s.Backend }) }

// of is one backend's values of one kind.
func (all samples) of(backend, kind string) (found series) {
	for _, s := range all {
		if v, ok := s.Values[kind]; ok && s.Backend == backend {
			found = append(found, v)
		}
	}
	return found
}

// bestDaemon names the release with the highest rate, or the lowest of anything else.
func (all samples) bestDaemon(kind string) (best string) {
	higher := kind == "iops" || kind == "mib_per_s"
	for _, runs := range all.backends() {
		name := runs[0].Backend
		if strings.HasPrefix(name, daemon) && (best == "" || all.of(name, kind).median() > all.of(best, kind).median() == higher) {
			best = name
		}
	}
	return best
}

// series has one value for each round.
type series []float64

func (s series) median() float64 {
	if len(s) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[(len(s)-1)/2] + sorted[len(s)/2]) / 2
}

// String is the median, with half the range as a share of it.
func (s series) String() string {
	switch m := s.median(); {
	case len(s) == 0:
		return ""
	case len(s) == 1 || m == 0:
		return figure(m)
	default:
		return fmt.Sprintf("%s ±%.0f%%", figure(m), 50*(slices.Max(s)-slices.Min(s))/m)
	}
}

// over divides round by round, so that a slow spell of the machine cancels out.
func (s series) over(other series) string {
	var ratios series
	for i := range min(len(s), len(other)) {
		if other[i] > 0 {
			ratios = append(ratios, s[i]/other[i])
		}
	}
	switch len(ratios) {
	case 0:
		return ""
	case 1:
		return fmt.Sprintf("**%.2f×**", ratios[0])
	}
	return fmt.Sprintf("**%.2f×** (%.2f–%.2f)", ratios.median(), slices.Min(ratios), slices.Max(ratios))
}

// figure has three significant digits.
func figure(v float64) string {
	if v <= 0 {
		return "0"
	}
	v, _ = strconv.ParseFloat(strconv.FormatFloat(v, 'e', 2, 64), 64)
	text := strconv.FormatFloat(v, 'f', min(max(2-int(math.Floor(math.Log10(v))), 0), 3), 64)
	for i := len(text) - 3; v >= 1000 && i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}
