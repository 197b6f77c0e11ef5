package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/target"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/throttle"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// readPatience is how long a reload waits for its files. An exit waits for a reload.
const readPatience = 5 * time.Second

// reading is what the command line, the environment and the settings file said at one time.
type reading struct {
	values map[string]string // by flag
	urls   []target.URL
}

func newReading(fs *pflag.FlagSet, urls []target.URL) reading {
	r := reading{values: map[string]string{}, urls: urls}
	fs.VisitAll(func(f *pflag.Flag) { r.values[f.Name] = f.Value.String() })
	return r
}

// reloader applies the edits of the settings file. A setting that was not edited
// keeps what the set command made of it.
type reloader struct {
	steering *steering
	keys     *hostFlags // nil unless key files are read at each connect
	// applied has the last reading of the settings that can change, and the first of the others.
	applied reading
}

func (r *reloader) reload() error {
	log := r.steering.log
	ctx, cancel := context.WithTimeout(context.Background(), readPatience)
	defer cancel()
	fresh, err := interruptible(ctx, func() (reading, error) { return reread(os.Args[1:], r.keys) })
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("the settings or keys could not be read in %v; check the file system that holds them", readPatience)
	}
	if err != nil {
		log.Error("reload refused; the running settings stay in force", zap.Error(err))
		return err
	}
	if err := r.apply(fresh); err != nil {
		log.Error("reload incomplete", zap.Error(err))
		return err
	}
	var fields []zap.Field
	if r.keys != nil {
		fields = append(fields, zap.String("keys", "valid; each path uses them from its next connect"))
	}
	log.Info("reloaded the settings", fields...)
	return nil
}

// reread reads the settings, and checks them as a start would before it opens the
// disk. It also checks the key files in use, which the new settings may not name.
func reread(args []string, keys *hostFlags) (reading, error) {
	cmd, args, err := chooseCommand(args)
	if err != nil {
		return reading{}, err
	}
	f, fs := new(serveFlags), newFlagSet(cmd.name)
	f.register(fs)
	if err := errors.Join(fs.Parse(args), loadSettings(fs)); err != nil {
		return reading{}, err
	}
	workers, err := f.workers.workers()
	if err != nil {
		return reading{}, err
	}
	urls, err := f.checkDisk()
	if err != nil {
		return reading{}, err
	}
	fresh := newReading(fs, urls)
	if onFabric(urls) {
		// A pipe can be read only once.
		if host := &f.fabric.host; host.readSecretsAgain() == nil {
			host.secretFile, host.targetSecretFile = "", ""
		}
		unused, err := f.fabric.prepare(urls, workers, f.readOnly, zap.NewNop())
		if err != nil {
			return reading{}, err
		}
		_ = unused.Close()
	}
	switch {
	case keys == nil:
	case keys.readSecretsAgain() == nil:
		err = errors.New("a key file is no longer a regular file; put the key back in one")
	default:
		_, _, err = keys.readSecrets()
	}
	return fresh, err
}

func (r *reloader) apply(fresh reading) error {
	change := control.Change{Limits: map[string]string{}}
	var live, needRestart, remove []string
	for _, name := range slices.Sorted(maps.Keys(fresh.values)) {
		switch value := fresh.values[name]; {
		case name == "target" && r.onlyPathsDiffer(fresh):
			change.AddPaths, remove = r.pathChanges(fresh.urls)
		case value == r.applied.values[name]:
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
	if err := r.steering.change(change); err != nil {
		return err
	}
	for _, name := range live {
		r.applied.values[name] = fresh.values[name]
	}
	if r.steering.restartNeeded.Store(&needRestart); needRestart != nil {
		r.steering.log.Warn("some settings take effect only at a restart", zap.String("settings", strings.Join(needRestart, ",")))
	}
	if !r.onlyPathsDiffer(fresh) {
		return nil
	}
	// Paths go in a step of their own, which fails while no other path works.
	if err := r.steering.change(control.Change{RemovePaths: remove}); err != nil {
		r.applied.urls = append(r.applied.urls, missingFrom(r.applied.urls, fresh.urls)...)
		return fmt.Errorf("the other edits are applied, but not the removal of %s: %w; then reload again", strings.Join(remove, " and "), err)
	}
	r.applied.urls = fresh.urls
	return nil
}

// onlyPathsDiffer tells whether the old and the new targets are paths to a disk that
// they name in the same way. With discovery, they are not paths.
func (r *reloader) onlyPathsDiffer(fresh reading) bool {
	var before, after nvme.Options
	return onFabric(r.applied.urls) && onFabric(fresh.urls) &&
		r.applied.values["discover"] == "false" && fresh.values["discover"] == "false" &&
		target.OneDisk(r.applied.urls, &before) == nil && target.OneDisk(fresh.urls, &after) == nil &&
		before.Subsystem == after.Subsystem && before.NamespaceID == after.NamespaceID && before.Volume == after.Volume
}

// pathChanges leaves out what the set command has done already.
func (r *reloader) pathChanges(urls []target.URL) (add, remove []string) {
	paths := r.steering.Status().Paths
	find := func(u target.URL) int {
		return slices.IndexFunc(paths, func(p control.Path) bool { return p.Transport == u.Transport && p.Address == u.Address() })
	}
	for _, u := range missingFrom(r.applied.urls, urls) {
		if i := find(u); i < 0 || paths[i].State == control.StateFailed {
			add = append(add, u.Endpoint().String())
		}
	}
	for _, u := range missingFrom(urls, r.applied.urls) {
		if find(u) >= 0 {
			remove = append(remove, u.Endpoint().String())
		}
	}
	return add, remove
}

// missingFrom returns, once each, the paths among urls that list lacks.
func missingFrom(list, urls []target.URL) (missing []target.URL) {
	for _, u := range urls {
		same := func(other target.URL) bool { return other.Endpoint() == u.Endpoint() }
		if !slices.ContainsFunc(list, same) && !slices.ContainsFunc(missing, same) {
			missing = append(missing, u)
		}
	}
	return missing
}
