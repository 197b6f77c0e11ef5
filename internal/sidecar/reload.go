package sidecar

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// readPatience is how long a reload waits for its files. An exit waits for a reload.
const readPatience = 5 * time.Second

// reading is what the command line, the environment and the settings file said at one time.
type reading struct {
	values map[string]string // by flag
	urls   []nvmeof.URL
}

// reload applies the edits of the settings file. A setting that was not edited keeps what
// the set command made of it.
func (d *Disk) reload() error {
	log := d.log
	ctx, cancel := context.WithTimeout(context.Background(), readPatience)
	defer cancel()
	fresh, err := interruptible(ctx, d.reread)
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("the settings or keys could not be read in %v; check the file system that holds them", readPatience)
	}
	if err != nil {
		log.Error("reload refused; the running settings stay in force", zap.Error(err))
		return err
	}
	if err := d.apply(fresh); err != nil {
		log.Error("reload incomplete", zap.Error(err))
		return err
	}
	var fields []zap.Field
	if d.rereadsKeys() {
		fields = append(fields, zap.String("keys", "valid; each path uses them from its next connect"))
	}
	log.Info("reloaded the settings", fields...)
	return nil
}

// reread reads the settings, and checks them as a start would before it opens the
// disk. It also checks the key files in use, which the new settings may not name.
func (d *Disk) reread() (reading, error) {
	o, err := d.sidecar.config.Load()
	if err != nil {
		return reading{}, err
	}
	spec := o.Disk
	if onFabric(spec.Targets) {
		if !spec.Fabric.Keys.Rereadable() {
			spec.Fabric.Keys = nvmeof.KeyFiles{}
		}
		if _, err := d.sidecar.newFabric(spec, zap.NewNop()); err != nil {
			return reading{}, err
		}
	}
	switch keys := d.spec.Fabric.Keys; {
	case !d.rereadsKeys():
	case !keys.Rereadable():
		err = errors.New("a key file is no longer a regular file; put the key back in one")
	default:
		_, _, err = keys.Read()
	}
	return reading{spec.Values, spec.Targets}, err
}

// rereadsKeys tells whether the disk reads its key files at each connect.
func (d *Disk) rereadsKeys() bool {
	return d.fabric != nil && d.fabric.options.HostSecret != "" && d.fabric.options.ReadSecrets != nil
}

func (d *Disk) apply(fresh reading) error {
	change := control.Change{Limits: map[string]string{}}
	var live, needRestart, remove []string
	for _, name := range slices.Sorted(maps.Keys(fresh.values)) {
		switch value := fresh.values[name]; {
		case name == "target" && d.onlyPathsDiffer(fresh):
			change.AddPaths, remove = d.pathChanges(fresh.urls)
		case value == d.applied.values[name]:
		case name == "log-level":
			change.LogLevel, live = value, append(live, name)
		case throttle.IsKind(name):
			if value == "" {
				value = "off"
			}
			change.Limits[name], live = value, append(live, name)
		default:
			needRestart = append(needRestart, name)
		}
	}
	if err := d.change(change); err != nil {
		return err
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
	if err := d.change(control.Change{RemovePaths: remove}); err != nil {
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

// pathChanges leaves out what the set command has done already.
func (d *Disk) pathChanges(urls []nvmeof.URL) (add, remove []string) {
	paths := d.Status().Paths
	find := func(u nvmeof.URL) int {
		return slices.IndexFunc(paths, func(p control.Path) bool { return p.Transport == u.Transport && p.Address == u.Address() })
	}
	for _, u := range missingFrom(d.applied.urls, urls) {
		if i := find(u); i < 0 || paths[i].State == control.StateFailed {
			add = append(add, u.Endpoint().String())
		}
	}
	for _, u := range missingFrom(urls, d.applied.urls) {
		if find(u) >= 0 {
			remove = append(remove, u.Endpoint().String())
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
