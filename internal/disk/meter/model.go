//go:build model

package meter

import "time"

// Single steps make every request slow, and its record would count among its instructions.
func init() { SlowTime = time.Hour }
