package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/target"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// planPaths checks a change of paths, and returns the step that makes it.
func (d *fabric) planPaths(add, remove []string) (func() error, error) {
	_, _, err := checkPaths(d.host.Status(), add, remove)
	return func() error { return d.setPaths(add, remove) }, err
}

// setPaths checks again, since discovery may have changed the paths meanwhile.
func (d *fabric) setPaths(add, remove []string) error {
	d.choosing.Lock()
	defer d.choosing.Unlock()
	added, removed, err := checkPaths(d.host.Status(), add, remove)
	if err != nil {
		return err
	}
	for _, u := range added {
		if err := d.host.AddPath(d.transports.Dialer(u)); err != nil {
			return err
		}
		d.choice.override(u.Endpoint(), true)
	}
	for _, p := range removed {
		if err := d.host.RemovePath(p.Transport, p.Address); err != nil {
			return err
		}
		d.choice.override(pathURL(p), false)
	}
	return nil
}

// targetURL is the first --target that has not been removed, or else the first path's URL.
func (d *fabric) targetURL(paths []nvme.PathStatus) target.URL {
	d.choosing.Lock()
	defer d.choosing.Unlock()
	for _, u := range d.urls {
		if !d.choice.removed[u.Endpoint()] || len(paths) == 0 {
			return u
		}
	}
	u := pathURL(paths[0])
	u.Subsystem, u.NamespaceID, u.Volume = d.options.Subsystem, d.options.NamespaceID, d.options.Volume
	return u
}

func checkPaths(disk nvme.Status, add, remove []string) (added []target.URL, removed []nvme.PathStatus, err error) {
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
			return nil, nil, fmt.Errorf("%s %s is a path already", u.Transport, u.Address())
		}
		added, left = append(added, u), append(left, nvme.PathStatus{Transport: u.Transport, Address: u.Address()})
	}
	// A mistyped new address must not leave the guest without its disk.
	if len(left) == 0 || slices.ContainsFunc(removed, usable) && !slices.ContainsFunc(left, usable) {
		return nil, nil, errors.New("that would remove the last path that works; add another, and wait until status shows it live")
	}
	return added, removed, nil
}

func leadsAlong(u target.URL, p nvme.PathStatus) bool {
	return u.Transport == p.Transport && u.Address() == p.Address
}

// parsePathTo reads a URL that names the disk's namespace, or no subsystem at all.
func parsePathTo(disk nvme.Status, text string) (target.URL, error) {
	u, err := target.ParseAddress(text)
	other := u.Subsystem != "" && u.Subsystem != disk.Subsystem || u.NamespaceID != 0 && disk.NamespaceID != 0 && u.NamespaceID != disk.NamespaceID
	if err == nil && u.Volume != "" && u.Volume != disk.Volume {
		return u, fmt.Errorf("%v names another disk, or this one by another identifier; a path must lead to %s", u, cmp.Or(string(disk.Volume), "the namespace that status shows"))
	}
	if err == nil && (other || u.Transport == target.Null) {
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
		urls = []string{target.RDMA + "://" + text, target.TCP + "://" + text}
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
		return 0, fmt.Errorf("%s is not a path of this disk; status lists them", text)
	case 1:
		return found[0], nil
	}
	return 0, fmt.Errorf("two paths lead to %s; name one as nvme+rdma://%[1]s or nvme+tcp://%[1]s", text)
}
