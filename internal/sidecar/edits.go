package sidecar

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// reading is what the command line, the environment and the settings file said at one time.
type reading struct {
	values map[string]string // by flag
	urls   []nvmeof.URL
}

// noteSettings takes the fresh settings for the disk's, but for those that await a restart.
func (d *Disk) noteSettings(fresh control.Settings) {
	old, settings := *d.settings.Load(), maps.Clone(fresh)
	needed := d.restartNeeded.Load()
	if needed == nil {
		return
	}
	for _, key := range *needed {
		if delete(settings, key); old[key] != nil {
			settings[key] = old[key]
		}
	}
	d.settings.Store(&settings)
}

// apply makes the edits that a running disk can take, and notes the others.
func (d *Disk) apply(fresh reading) error {
	change := control.Change{Limits: map[string]string{}}
	var live, needRestart, remove []string
	for _, name := range slices.Sorted(maps.Keys(fresh.values)) {
		switch value := fresh.values[name]; {
		case name == "target" && d.onlyPathsDiffer(fresh):
			change.AddPaths, remove = d.pathChanges(fresh.urls)
		case value == d.applied.values[name], name == "log-level":
		case throttle.IsKind(name):
			if value == "" {
				value = "off"
			}
			change.Limits[name], live = value, append(live, name)
		default:
			needRestart = append(needRestart, name)
		}
	}
	if _, err := d.change(change, false); err != nil {
		return err
	}
	if len(live)+len(change.AddPaths)+len(remove) > 0 {
		d.sidecar.api.Publish(control.EventChanged, d.name)
	}
	for _, name := range live {
		d.applied.values[name] = fresh.values[name]
	}
	if d.restartNeeded.Store(&needRestart); needRestart != nil {
		d.log.Warn("some settings take effect only at a restart", zap.String("settings", strings.Join(needRestart, ",")))
	}
	if !d.onlyPathsDiffer(fresh) {
		return nil
	}
	// Paths go in a step of their own, which fails while no other path works.
	_, err := d.change(control.Change{RemovePaths: remove}, false)
	if d.stalePaths = err != nil; d.stalePaths {
		d.applied.urls = append(d.applied.urls, missingFrom(d.applied.urls, fresh.urls)...)
		return fmt.Errorf("the other edits are applied, but not the removal of %s: %w; then reload again", strings.Join(remove, " and "), err)
	}
	d.applied.urls = fresh.urls
	return nil
}

// onlyPathsDiffer tells whether the old and the new targets are paths to a disk that
// they name in the same way. With discovery, they are not paths.
func (d *Disk) onlyPathsDiffer(fresh reading) bool {
	var before, after nvme.Options
	return onFabric(d.applied.urls) && onFabric(fresh.urls) &&
		d.applied.values["discover"] == "false" && fresh.values["discover"] == "false" &&
		nvmeof.OneDisk(d.applied.urls, &before) == nil && nvmeof.OneDisk(fresh.urls, &after) == nil &&
		before.Subsystem == after.Subsystem && before.NamespaceID == after.NamespaceID && before.Volume == after.Volume
}

// pathChanges makes an edited list of targets the disk's paths. That ends the API's changes
// of them, since an added path may lead to a server that the volume has been copied away from.
func (d *Disk) pathChanges(urls []nvmeof.URL) (add, remove []string) {
	if pathsText(urls) == pathsText(d.applied.urls) && !d.stalePaths {
		return nil, nil
	}
	paths := d.Status().Paths
	leads := func(u nvmeof.URL, p control.Path) bool { return p.Transport == u.Transport && p.Address == u.Address() }
	for _, u := range missingFrom(nil, urls) {
		if !slices.ContainsFunc(paths, func(p control.Path) bool { return leads(u, p) && p.State != control.StateFailed }) {
			add = append(add, u.Endpoint().String())
		}
	}
	for _, p := range paths {
		if !slices.ContainsFunc(urls, func(u nvmeof.URL) bool { return leads(u, p) }) {
			remove = append(remove, p.Transport+"://"+p.Address)
		}
	}
	return add, remove
}

// missingFrom returns, once each, the paths among urls that list lacks.
func missingFrom(list, urls []nvmeof.URL) (missing []nvmeof.URL) {
	for _, u := range urls {
		same := func(other nvmeof.URL) bool { return other.Endpoint() == u.Endpoint() }
		if !slices.ContainsFunc(list, same) && !slices.ContainsFunc(missing, same) {
			missing = append(missing, u)
		}
	}
	return missing
}
