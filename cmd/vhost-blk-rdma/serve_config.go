package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sidecar"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/virtio/virtioblk"
)

// diskOnlyFlags name one disk, so they are no default for another.
var diskOnlyFlags = []string{"target", "blk-file", "socket-path", "fd", "state-file", "serial"}

// sidecarWide tells the flags that hold for the whole process.
var sidecarWide = func() func(flag string) bool {
	var f serveFlags
	fs := newFlagSet("")
	f.workers.register(fs)
	f.fabric.rdma.register(fs)
	f.control.log.register(fs)
	names := append(settings.Names(fs), "metrics", "name", "socket-dir", "fd", settings.FileFlag, "print-capabilities", "version")
	return func(flag string) bool { return slices.Contains(names, flag) }
}()

// configuration is serve's command line, with the environment and the settings file behind it.
type configuration struct{ args []string }

func (c configuration) parse() (*serveFlags, *pflag.FlagSet, error) {
	f, fs := new(serveFlags), newFlagSet("serve")
	f.register(fs)
	return f, fs, fs.Parse(c.args)
}

// Load implements [sidecar.Configuration].
func (c configuration) Load() (o sidecar.Options, err error) {
	f, fs, err := c.parse()
	if err != nil {
		return o, usage.Wrap(err)
	}
	source, err := settings.Load(fs, os.Environ())
	if err != nil {
		return o, usage.Wrap(err)
	}
	if o, err = f.sidecarOptions(); err != nil {
		return o, err
	}
	if file := fs.Lookup(settings.FileFlag).Value.String(); file != "" {
		o.SettingsFile, _ = filepath.Abs(file)
	}
	o.ParseDisk = func(name string, values control.Settings) sidecar.DiskSpec {
		return c.parseSection(source, settings.NewSection(name, convertValues[[]string](values)))
	}
	if len(source.Sections()) == 0 && (f.socketDir == "" || slices.ContainsFunc(diskOnlyFlags, fs.Changed)) {
		spec, err := f.diskSpec(fs)
		spec.Settings = givenSettings(fs)
		o.Disks = []sidecar.DiskSpec{spec}
		return o, err
	}
	if i := slices.IndexFunc(diskOnlyFlags, fs.Changed); i >= 0 {
		return o, usage.Errorf("%s belongs to one disk, so it cannot be a default for several; set it in a [disk NAME] section", diskOnlyFlags[i])
	}
	if file := filepath.Base(fs.Lookup(settings.FileFlag).Value.String()); o.Name == "" {
		o.Name = cmp.Or(strings.TrimSuffix(file, filepath.Ext(file)), "sidecar")
	}
	for _, section := range source.Sections() {
		o.Disks = append(o.Disks, c.parseSection(source, section))
	}
	return o, nil
}

// parseSection lays a disk's own settings over the defaults.
func (c configuration) parseSection(source settings.Source, section settings.Section) sidecar.DiskSpec {
	f, fs, err := c.parse()
	err = cmp.Or(err, source.Fill(fs))
	f.targets, f.file, f.socket.path, f.socket.fd, f.fabric.options.StateFile, f.serial = nil, "", "", -1, "", ""
	if err == nil {
		err = section.Apply(fs, sidecarWide)
	}
	var spec sidecar.DiskSpec
	if err == nil {
		if spec, err = f.diskSpec(fs); err != nil {
			err = fmt.Errorf("%s: %w", section.Where, err)
		}
	}
	spec.Name, spec.Settings = cmp.Or(section.Name, sidecar.Placeholder(section.Where)), convertValues[control.Setting](section.Values())
	if spec.Err = usage.Wrap(err); err != nil {
		spec.Socket = sidecar.SocketSpec{FD: -1}
		if paths := spec.Settings["socket-path"]; len(paths) > 0 {
			spec.Socket.Path = paths[0]
		}
	}
	return spec
}

func convertValues[To, From ~[]string](from map[string]From) map[string]To {
	to := map[string]To{}
	for key, values := range from {
		to[key] = To(values)
	}
	return to
}

// givenSettings has the flags of a disk that were set.
func givenSettings(fs *pflag.FlagSet) control.Settings {
	given := control.Settings{}
	fs.Visit(func(f *pflag.Flag) {
		if list, ok := f.Value.(pflag.SliceValue); ok {
			given[f.Name] = list.GetSlice()
		} else if !sidecarWide(f.Name) {
			given[f.Name] = control.Setting{f.Value.String()}
		}
	})
	return given
}

func (f *serveFlags) sidecarOptions() (o sidecar.Options, err error) {
	o = sidecar.Options{
		Name: strings.TrimSpace(f.name), SocketDir: f.socketDir, StateDir: f.fabric.stateDir,
		Version: versionText(), CPUs: f.workers.cpus, Poll: time.Duration(f.workers.poll),
		LogLevel: f.control.log.level.Level(), LogStyle: f.control.log.style(), Metrics: string(f.control.metrics),
	}
	if err := settings.CheckName(o.Name); o.Name != "" && err != nil {
		return o, usage.Errorf("--name: %w", err)
	}
	if o.Workers, err = f.workers.workers(); err == nil {
		o.RDMA, err = f.fabric.rdma.options(nil)
	}
	return o, err
}

func (f *serveFlags) diskSpec(fs *pflag.FlagSet) (spec sidecar.DiskSpec, err error) {
	// This tidies the flags that NVMe/TCP shares.
	if _, err := f.fabric.rdma.options(nil); err != nil {
		return spec, err
	}
	spec = sidecar.DiskSpec{
		Socket: f.socket.spec(), File: f.file, Direct: f.direct, ReadOnly: f.readOnly, Serial: f.serial, BlockSize: uint32(f.blockSize),
		StopTimeout: f.stopTimeout, NoMemorySlots: f.noSlots, Limits: f.control.limits.limits, Fabric: f.fabric.spec(),
		Values: map[string]string{},
	}
	fs.VisitAll(func(f *pflag.Flag) { spec.Values[f.Name] = f.Value.String() })
	spec.Targets, err = f.checkDisk()
	return spec, err
}

// checkDisk checks the flags that name the disk, and returns its URLs.
func (f *serveFlags) checkDisk() (urls []nvmeof.URL, err error) {
	for _, text := range f.targets {
		u, err := nvmeof.Parse(text)
		if err != nil {
			return nil, usage.Wrap(err)
		}
		urls = append(urls, u)
	}
	if err := virtioblk.CheckSerial(f.serial); err != nil {
		return nil, usage.Wrap(err)
	}
	switch size := f.blockSize; {
	case size != 0 && (size < 512 || size > 64*units.KiB || size&(size-1) != 0):
		return nil, usage.Errorf("--logical-block-size takes a power of two from 512 to 64K, usually 512 or 4096, not %d", size)
	case len(urls) == 0 && f.file == "":
		return nil, usage.Errorf("name a disk with --target URL or --blk-file FILE; see %s --help", program)
	case len(urls) > 0 && f.file != "":
		return nil, usage.Errorf("give --target or --blk-file, not both")
	case f.fabric.volume.singleWriter == "require" && (f.file != "" || urls[0].Transport == nvmeof.Null):
		return nil, usage.Errorf("--single-writer require needs a target's reservations, which a file or a null disk lacks; drop it, and a file is still locked")
	}
	return urls, nil
}
