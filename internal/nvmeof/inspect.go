package nvmeof

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// Inspect looks at a volume, and returns the first path that answers.
func (t Transports) Inspect(ctx context.Context, urls []URL, opts nvme.Options) (URL, nvme.VolumeStatus, error) {
	var failures error
	for _, u := range urls {
		status, err := nvme.InspectVolume(ctx, t.Dialer(u), opts)
		if err == nil {
			u.NamespaceID, u.Volume = opts.NamespaceID, opts.Volume
			return u, status, nil
		}
		if len(urls) > 1 {
			err = fmt.Errorf("%s %s: %w", u.Transport, u.Address(), err)
		}
		failures = errors.Join(failures, err)
	}
	return URL{}, nvme.VolumeStatus{}, failures
}

// User says in words who holds a volume, waits for it or has paused on it. It is empty for a free one.
func User(v nvme.VolumeStatus) string {
	if v.LockHolder != "" || len(v.Registrants) == 0 {
		return v.LockHolder
	}
	holder := slices.IndexFunc(v.Registrants, func(r nvme.Registrant) bool { return r.Holder })
	return v.Registrants[max(holder, 0)].Description
}

// CheckFree refuses a volume that has a [User]: taking it would cost a paused VM its disk.
// If ignoreKeys is set, only a lock on this host counts.
func (t Transports) CheckFree(ctx context.Context, urls []URL, opts nvme.Options, ignoreKeys bool) error {
	path, v, err := t.Inspect(ctx, urls, opts)
	if ignoreKeys {
		v.Registrants = nil
	}
	if user := User(v); err == nil && user != "" {
		path.Subsystem = opts.Subsystem
		return fmt.Errorf("the volume is in use by %s; stop its VM, or if that is gone, run: vhost-blk-rdma volume release --target %v", user, path)
	}
	return err
}
