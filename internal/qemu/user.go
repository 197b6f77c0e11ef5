package qemu

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/account"
)

// User is the identity under which QEMU opens files.
type User struct {
	UID    uint32
	Groups []uint32 // the primary one first
	// Override is CAP_DAC_OVERRIDE. Root has it, unless libvirt took it away.
	Override bool
}

// processUser reads a process's identity. It returns nil if that is hidden.
func processUser(pid int) *User {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return nil
	}
	u := new(User)
	for line := range strings.Lines(string(status)) {
		key, rest, _ := strings.Cut(line, ":")
		// Of the real, effective, saved and file system ids, the last one counts.
		switch ids := parseIDs(strings.Fields(rest)); {
		case key == "Uid" && len(ids) == 4:
			u.UID = ids[3]
		case key == "Gid" && len(ids) == 4:
			u.Groups = append(u.Groups, ids[3])
		case key == "Groups":
			u.Groups = append(u.Groups, ids...)
		case key == "CapEff":
			caps, _ := strconv.ParseUint(strings.TrimSpace(rest), 16, 64)
			u.Override = caps&(1<<unix.CAP_DAC_OVERRIDE) != 0
		}
	}
	return u
}

// labelUser reads libvirt's "+UID:+GID" or "USER:GROUP", and adds the groups
// that libvirt will give that user. It returns nil if there is no such user.
func labelUser(label string) *User {
	name, group, _ := strings.Cut(strings.ReplaceAll(label, "+", ""), ":")
	if u, err := user.Lookup(name); err == nil {
		name = u.Uid
	}
	ids := parseIDs([]string{name})
	gid, found := account.GroupID(group)
	if len(ids) == 0 || !found {
		return nil
	}
	ids = append(ids, uint32(gid))
	if u, err := user.LookupId(name); err == nil {
		more, _ := u.GroupIds()
		ids = append(ids, parseIDs(more)...)
	}
	return &User{UID: ids[0], Groups: ids[1:], Override: ids[0] == 0}
}

func parseIDs(fields []string) []uint32 {
	var ids []uint32
	for _, field := range fields {
		if id, err := strconv.ParseUint(field, 10, 32); err == nil {
			ids = append(ids, uint32(id))
		}
	}
	return ids
}

// String is the user's name, or else the number.
func (u *User) String() string {
	id := strconv.Itoa(int(u.UID))
	if found, err := user.LookupId(id); err == nil {
		return found.Username
	}
	return id
}

// group names a group through which the user could be let in: kvm, which the
// service's user is in too, or else the primary one.
func (u *User) group() string {
	var names []string
	for _, gid := range u.Groups {
		name := strconv.Itoa(int(gid))
		if found, err := user.LookupGroupId(name); err == nil {
			name = found.Name
		}
		names = append(names, name)
	}
	if len(names) == 0 || slices.Contains(names, "kvm") {
		return "kvm"
	}
	return names[0]
}

// ReachError says that QEMU's user cannot connect to a socket.
type ReachError struct{ Problem, Cure string }

func (e *ReachError) Error() string { return e.Problem + "; " + e.Cure }

// Reach returns a *ReachError if permission bits keep the user from a socket.
// What the caller itself cannot see, or an access list decides, passes.
func (u *User) Reach(socket string) error {
	const search, write = 1, 2
	real := realPath(socket)
	for _, path := range []string{socket, real} {
		for dir := filepath.Dir(path); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
			if mode, ok := u.may(dir, search); !ok {
				return &ReachError{
					fmt.Sprintf("QEMU runs as %s, who cannot enter %s (mode %04o)", u, dir, mode),
					"put the socket in a folder that others may search, such as " + ServiceDir,
				}
			}
		}
	}
	if mode, ok := u.may(real, write); !ok {
		cure := "start the sidecar with --socket-group " + u.group()
		if filepath.Dir(real) == ServiceDir {
			cure = fmt.Sprintf("put 'socket-group = %s' in the disk's settings and restart it", u.group())
		}
		return &ReachError{fmt.Sprintf("QEMU runs as %s, who may not connect to %s (mode %04o)", u, socket, mode), cure}
	}
	return nil
}

func (u *User) may(path string, bit uint32) (mode uint32, ok bool) {
	var stat syscall.Stat_t
	if u.Override || syscall.Stat(path, &stat) != nil {
		return 0, true
	}
	mode = stat.Mode & 0o777
	if stat.Uid == u.UID {
		return mode, mode>>6&bit != 0
	}
	if _, err := unix.Getxattr(path, "system.posix_acl_access", nil); !errors.Is(err, unix.ENODATA) && !errors.Is(err, unix.ENOTSUP) {
		return mode, true
	}
	if slices.Contains(u.Groups, stat.Gid) {
		return mode, mode>>3&bit != 0
	}
	return mode, mode&bit != 0
}

// commandLine returns a process's arguments, or none if they are hidden.
func commandLine(pid int) []string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == 0 })
}

// findProcess returns the QEMU that libvirt started for a domain, or 0.
func findProcess(uuid string) int {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		args := commandLine(pid)
		if i := slices.Index(args, "-uuid"); i > 0 && i+1 < len(args) && args[i+1] == uuid {
			return pid
		}
	}
	return 0
}
