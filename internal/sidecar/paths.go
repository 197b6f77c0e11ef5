package sidecar

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// pathEdits has true for each path that the operator has added, and false for each removed.
// Its keys are URLs that end after the port.
type pathEdits map[string]bool

var (
	errIsPath = errors.New("is a path already")
	errNoPath = errors.New("is not a path of this disk; status lists them")
)

// setPaths checks all of a change before it makes any. If idempotent is set, it passes over
// the paths that are as the change wants them.
func (f *fabric) setPaths(add, remove []string, idempotent bool) (pathEdits, error) {
	f.choosing.Lock()
	defer f.choosing.Unlock()
	disk, edits := f.host.Status(), pathEdits{}
	if idempotent {
		add = slices.DeleteFunc(slices.Clone(add), func(text string) bool {
			_, _, err := checkPaths(disk, []string{text}, nil)
			return errors.Is(err, errIsPath)
		})
		remove = slices.DeleteFunc(slices.Clone(remove), func(text string) bool {
			_, err := pathNamed(disk, disk.Paths, text)
			return errors.Is(err, errNoPath)
		})
	}
	added, removed, err := checkPaths(disk, add, remove)
	if err != nil {
		return nil, err
	}
	for _, u := range added {
		if err := f.host.AddPath(f.transports.Dialer(u)); err != nil {
			return nil, err
		}
		f.choice.override(u.Endpoint(), true)
		edits[u.Endpoint().String()] = true
	}
	for _, p := range removed {
		if err := f.host.RemovePath(p.Transport, p.Address); err != nil {
			return nil, err
		}
		f.choice.override(pathURL(p), false)
		edits[pathURL(p).String()] = false
	}
	return edits, nil
}

// restorePaths comes before connect.
func (f *fabric) restorePaths(edits pathEdits) {
	for _, text := range slices.Sorted(maps.Keys(edits)) {
		for _, u := range nvmeof.ParseEndpoints(text) {
			if f.choice.override(u, edits[text]); edits[text] {
				f.restored = append(f.restored, u)
			}
		}
	}
}

// firstPaths are those to open the disk with, if it has no discovery.
func (f *fabric) firstPaths() []nvmeof.URL {
	paths := slices.DeleteFunc(slices.Clone(f.urls), func(u nvmeof.URL) bool { return f.choice.removed[u.Endpoint()] })
	if paths = append(paths, missingFrom(paths, f.restored)...); len(paths) == 0 {
		return f.urls
	}
	return paths
}

// targetURL is the first --target that has not been removed, or else the first path's URL.
func (f *fabric) targetURL(paths []nvme.PathStatus) nvmeof.URL {
	f.choosing.Lock()
	defer f.choosing.Unlock()
	for _, u := range f.urls {
		if !f.choice.removed[u.Endpoint()] || len(paths) == 0 {
			return u
		}
	}
	u := pathURL(paths[0])
	u.Subsystem, u.NamespaceID, u.Volume = f.options.Subsystem, f.options.NamespaceID, f.options.Volume
	return u
}

func checkPaths(disk nvme.Status, add, remove []string) (added []nvmeof.URL, removed []nvme.PathStatus, err error) {
	left := slices.Clone(disk.Paths)
	for _, text := range remove {
		i, err := pathNamed(disk, left, text)
		if err != nil {
			return nil, nil, err
		}
		removed, left = append(removed, left[i]), slices.Delete(left, i, i+1)
	}
	for _, text := range add {
		u, err := parsePathTo(disk, text)
		if err != nil {
			return nil, nil, err
		}
		taken := func(p nvme.PathStatus) bool { return leadsAlong(u, p) && p.State != nvme.StateFailed }
		if slices.ContainsFunc(left, taken) || slices.ContainsFunc(removed, func(p nvme.PathStatus) bool { return leadsAlong(u, p) }) {
			return nil, nil, fmt.Errorf("%s %s %w", u.Transport, u.Address(), errIsPath)
		}
		added, left = append(added, u), append(left, nvme.PathStatus{Transport: u.Transport, Address: u.Address()})
	}
	// A mistyped new address must not leave the guest without its disk.
	if len(left) == 0 || slices.ContainsFunc(removed, usable) && !slices.ContainsFunc(left, usable) {
		return nil, nil, errors.New("that would remove the last path that works; add another, and wait until status shows it live")
	}
	return added, removed, nil
}

func leadsAlong(u nvmeof.URL, p nvme.PathStatus) bool {
	return u.Transport == p.Transport && u.Address() == p.Address
}

// parsePathTo reads a URL that names the disk's namespace, or no subsystem at all.
func parsePathTo(disk nvme.Status, text string) (nvmeof.URL, error) {
	u, err := nvmeof.ParseAddress(text)
	other := u.Subsystem != "" && u.Subsystem != disk.Subsystem || u.NamespaceID != 0 && disk.NamespaceID != 0 && u.NamespaceID != disk.NamespaceID
	if err == nil && u.Volume != "" && u.Volume != disk.Volume {
		return u, fmt.Errorf("%v names another disk, or this one by another identifier; a path must lead to %s", u, cmp.Or(string(disk.Volume), "the namespace that status shows"))
	}
	if err == nil && (other || u.Transport == nvmeof.Null) {
		err = fmt.Errorf("%v names another disk; a path must lead to namespace %d of %s", u, disk.NamespaceID, disk.Subsystem)
	}
	return u, err
}

// pathNamed finds a path by its URL, by its address, or by both words as status
// prints them.
func pathNamed(disk nvme.Status, paths []nvme.PathStatus, text string) (int, error) {
	text = strings.Join(strings.Fields(text), "://")
	urls := []string{text}
	if !strings.Contains(text, "://") {
		urls = []string{nvmeof.RDMA + "://" + text, nvmeof.TCP + "://" + text}
	}
	var found []int
	for _, url := range urls {
		u, err := parsePathTo(disk, url)
		if err != nil {
			return 0, err
		}
		if i := slices.IndexFunc(paths, func(p nvme.PathStatus) bool { return leadsAlong(u, p) }); i >= 0 {
			found = append(found, i)
		}
	}
	switch len(found) {
	case 0:
		return 0, fmt.Errorf("%s %w", text, errNoPath)
	case 1:
		return found[0], nil
	}
	return 0, fmt.Errorf("two paths lead to %s; name one as nvme+rdma://%[1]s or nvme+tcp://%[1]s", text)
}
