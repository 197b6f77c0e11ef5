package hook

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

const (
	// retryTime is how long a target that refuses is tried again, as while a link comes up.
	retryTime  = 5 * time.Second
	retryDelay = time.Second
	// storageLimit bounds the wait for a target that says nothing.
	storageLimit = time.Minute
)

// api changes the disks of a running sidecar, which keeps them across a crash.
type api struct{ client *control.Client }

func (h Host) api(name string) api {
	return api{control.NewClient(filepath.Join(h.Dir, name, name+control.APISuffix))}
}

// serve adds disks, and returns once each has reached its storage or failed to.
func (a api) serve(ctx context.Context, disks ...qemu.SidecarDisk) error {
	ctx, cancel := context.WithTimeout(ctx, storageLimit)
	defer cancel()
	failures := make([]error, len(disks))
	var adding sync.WaitGroup
	for i, disk := range disks {
		adding.Go(func() { failures[i] = a.add(ctx, disk) })
	}
	adding.Wait()
	return cmp.Or(failures...)
}

func (a api) add(ctx context.Context, disk qemu.SidecarDisk) error {
	settings := control.Settings{}
	for key, values := range disk.Values() {
		settings[key] = values
	}
	for began := time.Now(); ; time.Sleep(retryDelay) {
		_, err := a.client.Add(ctx, disk.Name, control.NewDisk{Settings: settings})
		if err == nil {
			return nil
		}
		cause := strings.TrimPrefix(err.Error(), "disk "+disk.Name+": ")
		switch {
		case ctx.Err() != nil:
			return fmt.Errorf("disk %s: cannot reach its storage in time; check the target with 'vhost-blk-rdma doctor --target'", disk.Name)
		case control.CodeOf(err) != control.CodeUnreachable:
			return fmt.Errorf("disk %s: %s", disk.Name, cause)
		case time.Since(began) >= retryTime:
			return fmt.Errorf("disk %s: cannot reach its storage: %s", disk.Name, cause)
		}
	}
}

// forgetPermanent removes the disks that a new sidecar has brought back because of a
// --permanent. They could contradict the metadata, which alone goes to other hosts.
func (a api) forgetPermanent(ctx context.Context) error {
	disks, err := a.client.Disks(ctx)
	for _, disk := range disks {
		if err == nil && disk.Origin == control.OriginAPI {
			err = a.remove(ctx, disk.Name)
		}
	}
	return err
}

// checkUnused keeps attach from taking over a disk that "disk add" has made.
func (a api) checkUnused(ctx context.Context, name string) error {
	disks, err := a.client.Disks(ctx)
	if slices.ContainsFunc(disks, func(d control.DiskInfo) bool { return d.Name == name }) {
		return fmt.Errorf("the sidecar has a disk %s that is not in the domain's metadata; choose another name, or remove that one with 'vhost-blk-rdma disk remove'", name)
	}
	return err
}

// remove is for a disk that has no device, so it does not wait for QEMU to hang up.
func (a api) remove(ctx context.Context, name string) error {
	return a.client.Remove(ctx, name, control.Removal{Force: true})
}
