// Package prefetch starts to load cache lines, so that their misses overlap.
package prefetch

import "unsafe"

// Line is an address. It keeps nothing alive, and need not be mapped: a prefetch
// never faults, and so never maps a page.
type Line uintptr

// At is the line that holds *p.
func At(p *byte) Line { return Line(uintptr(unsafe.Pointer(p))) }
