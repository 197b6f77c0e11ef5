// Package cpucache makes memory cold, for measurements.
package cpucache

// Evict pushes mem out of the CPU's caches.
func Evict(mem []byte) {
	const smallestLine = 64
	for at := 0; at < len(mem); at += smallestLine {
		evictLine(&mem[at])
	}
}
