package main

import (
	"context"
	"time"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/doctor"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

// inspectLimit bounds doctor's questions to QEMU or libvirt.
const inspectLimit = time.Minute

// doctorVMFlags names a VM for doctor, and the disks that it is to get.
type doctorVMFlags struct {
	vm      vmFlags
	sockets []string
}

func (f *doctorVMFlags) register(fs *pflag.FlagSet) {
	f.vm.register(fs)
	fs.StringArrayVar(&f.sockets, "socket-path", nil, "check that the VM could take the disk on `PATH`")
}

// checks returns none if no VM is named.
func (f *doctorVMFlags) checks() ([]doctor.Check, error) {
	if !f.vm.named() && len(f.sockets) == 0 {
		return nil, nil
	}
	err := f.vm.check()
	if err != nil {
		return nil, err
	}
	for i, path := range f.sockets {
		if f.sockets[i], err = qemu.SocketPath(path); err != nil {
			return nil, usage.Wrap(err)
		}
	}
	return []doctor.Check{f.inspect}, nil
}

func (f *doctorVMFlags) inspect(ctx context.Context) []doctor.Finding {
	limited, cancel := context.WithTimeout(ctx, inspectLimit)
	defer cancel()
	var facts qemu.Facts
	err := f.vm.with(limited, func(vm qemu.VM) (err error) {
		facts, err = vm.Inspect(limited)
		return err
	})
	if err != nil {
		return []doctor.Finding{doctor.VMFailure("VM", "connection", err)}
	}
	return doctor.VM(ctx, facts, f.sockets, qemu.AskBackend)
}
