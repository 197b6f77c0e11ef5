package main

import (
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/offline"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
)

// storageFlags name a volume or a file that a command copies to or from.
type storageFlags struct {
	targets []string
	file    string
}

func (f *storageFlags) register(fs *pflag.FlagSet, what string) {
	fs.StringArrayVar(&f.targets, "target", nil, "`URL` of "+what+"; repeat it for more paths")
	fs.StringVar(&f.file, "blk-file", "", "use a raw `FILE` or block device instead")
}

func (f *storageFlags) given() bool { return len(f.targets) > 0 || f.file != "" }

// parse returns URLs, or an absolute path. It takes a path after --target too.
func (f *storageFlags) parse() (urls []nvmeof.URL, file string, err error) {
	switch only := strings.TrimSpace(strings.Join(f.targets, "")); {
	case !f.given():
		return nil, "", usage.Errorf("name the volume with --target URL, or a file with --blk-file FILE")
	case len(f.targets) > 0 && f.file != "":
		return nil, "", usage.Errorf("give --target or --blk-file, not both")
	case f.file != "":
		file, err = filepath.Abs(f.file)
		return nil, file, err
	case len(f.targets) == 1 && (strings.HasPrefix(only, "/") || strings.HasPrefix(only, ".")):
		file, err = filepath.Abs(only)
		return nil, file, err
	}
	for _, text := range f.targets {
		u, err := nvmeof.Parse(text)
		if err != nil {
			return nil, "", usage.Wrap(err)
		} else if u.Transport == nvmeof.Null {
			return nil, "", usage.Errorf("a null disk keeps no data; give an nvme+rdma or nvme+tcp URL")
		}
		urls = append(urls, u)
	}
	return urls, "", nil
}

// offlineFlags are for a command that opens that storage itself.
type offlineFlags struct {
	storageFlags
	volume volumeFlags
	host   hostFlags
	rdma   rdmaFlags
}

// registerRest follows the command's own flags.
func (f *offlineFlags) registerRest(fs *pflag.FlagSet) {
	f.volume.registerLockDir(fs)
	manual.Group(fs, "Connecting", f.host.register)
	manual.Group(fs, "RDMA", f.rdma.register)
}

// with calls use, and touches no network itself.
func (f *offlineFlags) with(use func(*offline.Volume) error) (err error) {
	var v offline.Volume
	if v.URLs, v.File, err = f.parse(); err != nil {
		return err
	} else if v.File != "" {
		return use(&v)
	}
	if v.NVMe, err = f.host.options(commandLogger()); err != nil {
		return err
	}
	f.volume.apply(&v.NVMe)
	if err := nvmeof.OneDisk(v.URLs, &v.NVMe); err != nil {
		return usage.Wrap(err)
	}
	transports, client, err := f.host.transports(&f.rdma, zap.NewNop())
	if err != nil {
		return err
	}
	defer client.Close()
	v.Transports, v.NVMe.Memory = transports, client
	return use(&v)
}
