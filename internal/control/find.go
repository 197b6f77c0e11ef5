package control

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	program = "vhost-blk-rdma"
	// SystemFolder holds the sockets of the system service.
	SystemFolder = "/run/" + program
)

// Host is where sidecars are looked for.
type Host struct {
	Folders []string // that hold sidecars' sockets and no others
	Proc    string   // the proc file system
}

// ThisHost has the folders of the system's and of the user's service.
func ThisHost() Host {
	h := Host{Folders: []string{SystemFolder}, Proc: "/proc"}
	if dir := os.Getenv("XDG_RUNTIME_DIR"); filepath.IsAbs(dir) {
		h.Folders = append(h.Folders, filepath.Join(dir, program))
	}
	return h
}

// Sockets lists the vhost-user sockets that the user may see, and the sidecars' own control
// sockets, in order of name. Those in the folders count even if their process has crashed
// or fails to start. It connects to nothing. The error names an unreadable folder.
func (h Host) Sockets() (sockets []string, err error) {
	sockets, err = h.inFolders()
	processes, _ := os.ReadDir(h.Proc)
	for _, p := range processes {
		if _, notPID := strconv.Atoi(p.Name()); notPID == nil {
			sockets = append(sockets, socketsOf(filepath.Join(h.Proc, p.Name()))...)
		}
	}
	sockets = distinct(sockets)
	slices.SortFunc(sockets, func(a, b string) int { return strings.Compare(Name(a)+"\x00"+a, Name(b)+"\x00"+b) })
	return sockets, err
}

// folderDepth is how far below the folders a VM's sidecar may keep its sockets.
const folderDepth = 2

func (h Host) inFolders() (sockets []string, err error) {
	var look func(dir string, depth int)
	look = func(dir string, depth int) {
		entries, failure := os.ReadDir(dir)
		if errors.Is(failure, fs.ErrPermission) {
			err = fmt.Errorf("cannot look in %s; run this as root to see the disks there", dir)
		}
		for _, entry := range entries {
			switch socket := filepath.Join(dir, strings.TrimSuffix(entry.Name(), Suffix)); {
			case entry.IsDir() && depth < folderDepth:
				look(filepath.Join(dir, entry.Name()), depth+1)
			case strings.HasSuffix(socket, NBDSuffix) && isSocket(strings.TrimSuffix(socket, NBDSuffix)):
			case entry.Type() == fs.ModeSocket && !slices.Contains(sockets, socket) && sidecarBehind(socket) == socket:
				sockets = append(sockets, socket)
			}
		}
	}
	for _, dir := range h.Folders {
		look(dir, 0)
	}
	return sockets, err
}

// sidecarBehind returns NAME.api for a NAME.sock that is no disk's. A per-disk unit makes
// that socket even if its settings file has sections. Any other path stays as it is.
func sidecarBehind(socket string) string {
	if api := strings.TrimSuffix(socket, ".sock") + APISuffix; isSocket(api) && !isSocket(socket+Suffix) {
		return api
	}
	return socket
}

// distinct drops later paths to the same control socket.
func distinct(sockets []string) []string {
	var seen []fs.FileInfo
	return slices.DeleteFunc(sockets, func(socket string) bool {
		info, err := os.Stat(controlPath(socket))
		if err != nil {
			return errors.Is(err, fs.ErrNotExist) && !isSocket(socket)
		}
		if slices.ContainsFunc(seen, func(other fs.FileInfo) bool { return os.SameFile(info, other) }) {
			return true
		}
		seen = append(seen, info)
		return false
	})
}

// socketsOf finds the control sockets of a process, if it is a sidecar. Other
// programs end their sockets in .ctl too, and must not be spoken to.
func socketsOf(process string) (sockets []string) {
	if name, _ := os.ReadFile(process + "/comm"); !strings.HasPrefix(string(name), program) {
		return nil
	}
	held := map[string]bool{}
	descriptors, _ := os.ReadDir(process + "/fd")
	for _, fd := range descriptors {
		link, _ := os.Readlink(process + "/fd/" + fd.Name())
		held[link] = true
	}
	table, _ := os.ReadFile(process + "/net/unix")
	for row := range strings.Lines(string(table)) {
		// Num RefCount Protocol Flags Type St Inode Path
		numbers, path, _ := strings.Cut(strings.TrimSuffix(row, "\n"), " /")
		fields := strings.Fields(numbers)
		socket, ok := strings.CutSuffix("/"+path, Suffix)
		if !ok && !strings.HasSuffix(socket, APISuffix) || len(fields) != 7 || !held["socket:["+fields[6]+"]"] {
			continue
		}
		if rest, long := strings.CutPrefix(socket, ownDescriptors); long {
			dir, _ := os.Readlink(process + "/fd/" + filepath.Dir(rest))
			socket = filepath.Join(dir, filepath.Base(rest))
		}
		if !isSocket(controlPath(socket)) {
			socket = process + "/root" + socket // in a container, or under a private /tmp
		}
		sockets = append(sockets, socket)
	}
	return sockets
}

// Resolve turns what a user calls a disk into the path of its vhost-user socket. That may
// be its name, SIDECAR/NAME, or either of its sockets. For a sidecar with a control socket
// of its own, it returns that socket.
func (h Host) Resolve(disk string) (string, error) {
	if disk = strings.TrimSpace(disk); disk == "" {
		return "", errors.New("the name of the disk is empty")
	}
	if !isSocket(disk + Suffix) {
		disk = strings.TrimSuffix(disk, Suffix)
	}
	if isSocket(disk) || isSocket(controlPath(sidecarBehind(disk))) || filepath.IsAbs(disk) || strings.Count(disk, "/") > 1 {
		return sidecarBehind(disk), nil
	}
	if sidecar, name, found := strings.Cut(disk, "/"); found {
		return h.resolveIn(sidecar, name), nil
	}
	// A service's disk comes first: any user can run a sidecar with the same name.
	for _, dir := range h.Folders {
		if socket := sidecarBehind(filepath.Join(dir, Name(disk)+".sock")); isSocket(socket) || isSocket(socket+Suffix) {
			return socket, nil
		}
	}
	otherName := func(socket string) bool { return Name(socket) != Name(disk) && Name(socket) != disk+APISuffix }
	sockets, _ := h.inFolders()
	if sockets = slices.DeleteFunc(sockets, otherName); len(sockets) == 0 {
		all, _ := h.Sockets()
		if sockets = slices.DeleteFunc(slices.Clone(all), otherName); len(sockets) == 0 {
			sockets = disksCalled(disk, slices.DeleteFunc(all, func(socket string) bool { return !IsSidecar(socket) }))
		}
	}
	switch {
	case len(sockets) > 1:
		return "", fmt.Errorf("several disks are called %s; name one by its socket: %s", disk, strings.Join(sockets, ", "))
	case len(sockets) == 1:
		return sockets[0], nil
	case strings.HasSuffix(disk, ".sock"):
		return disk, nil
	}
	return filepath.Join(h.Folders[0], disk+".sock"), nil
}

// resolveIn takes the two parts for a relative path, unless they name a sidecar and its disk.
func (h Host) resolveIn(sidecar, disk string) string {
	if api, err := h.Resolve(sidecar); err == nil && isSocket(controlPath(api)) {
		disks, _ := NewClient(api).Disks(context.Background())
		if i := slices.IndexFunc(disks, func(d DiskInfo) bool { return d.Name == disk }); i >= 0 {
			return disks[i].Socket
		}
	}
	return sidecar + "/" + disk
}

// disksCalled asks sidecars for the sockets of their disks with a name.
func disksCalled(name string, sidecars []string) (sockets []string) {
	for _, s := range Survey(context.Background(), sidecars) {
		if s.Name == name && s.Answered() {
			sockets = append(sockets, s.Socket)
		}
	}
	return sockets
}

func isSocket(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().Type() == fs.ModeSocket
}
