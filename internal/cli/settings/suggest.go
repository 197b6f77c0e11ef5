package settings

import (
	"strings"

	"github.com/agnivade/levenshtein"
)

// Nearest returns the known word that is most like word, and whether it is near
// enough to be what was meant. Of equals, the first wins.
func Nearest(word string, known []string) (nearest string, near bool) {
	word = strings.ReplaceAll(strings.ToLower(word), "_", "-")
	word = word[:min(len(word), 64)]
	least := 0
	for _, candidate := range known {
		// In tenths of an edit. A word that was cut short or has a part too many
		// ranks between one slip and two.
		edits := levenshtein.ComputeDistance(word, candidate)
		cost := 10 * edits
		switch {
		case min(len(word), len(candidate)) < 3:
		case strings.HasPrefix(candidate, word):
			cost = min(cost, 12)
		case strings.Contains(candidate, word), strings.Contains(word, candidate):
			cost = min(cost, 13+min(edits/2, 6))
		}
		if swapped(word, candidate) {
			cost = 9
		}
		if nearest == "" || cost < least {
			nearest, least = candidate, cost
		}
	}
	return nearest, nearest != "" && least < 10*(max(len(word)/3, 1)+1)
}

// swapped tells whether a is b with two neighbouring letters exchanged.
func swapped(a, b string) bool {
	for i := 0; len(a) == len(b) && i+1 < len(a); i++ {
		if a[i] != b[i] {
			return a[i] == b[i+1] && a[i+1] == b[i] && a[i+2:] == b[i+2:]
		}
	}
	return false
}
