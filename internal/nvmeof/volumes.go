package nvmeof

import (
	"context"
	"errors"
	"fmt"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// Volume is a namespace, and one way to it. The URL names it by identity if it has one.
type Volume struct {
	URL URL
	nvme.Volume
}

// Volumes lists the namespaces behind each way to a subsystem. It returns what it
// found together with the errors of those that refused or did not answer.
func (t Transports) Volumes(ctx context.Context, subsystems []URL, opts nvme.Options) (found []Volume, err error) {
	for _, u := range subsystems {
		opts.Subsystem = u.Subsystem
		volumes, listErr := nvme.ListVolumes(ctx, t.Dialer(u), opts)
		if ctx.Err() != nil {
			return found, ctx.Err()
		} else if listErr != nil {
			err = errors.Join(err, fmt.Errorf("%v: %w", u, listErr))
		}
		for _, v := range volumes {
			named := u
			if named.Volume = v.ID; v.ID == "" {
				named.NamespaceID = v.NamespaceID
			}
			found = append(found, Volume{named, v})
		}
	}
	return found, err
}
