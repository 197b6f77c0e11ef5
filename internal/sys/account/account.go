// Package account looks up the host's groups.
package account

import (
	"math"
	"os/user"
	"strconv"
)

// GroupID takes a group's name or number. A name comes first, as for chown.
func GroupID(group string) (gid int, ok bool) {
	if found, err := user.LookupGroup(group); err == nil {
		group = found.Gid
	}
	gid, err := strconv.Atoi(group)
	return gid, err == nil && uint64(gid) < math.MaxUint32 // the kernel would cut off a larger one
}
