package job

import (
	"context"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
)

// Jobs ask storage these things, where it has an answer.

// confirm waits until storage has checked afresh that it has the right to write.
func confirm(ctx context.Context, storage block.Device, patience time.Duration) error {
	s, ok := storage.(interface{ Confirm(context.Context) error })
	if !ok {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := s.Confirm(limited); ctx.Err() == nil {
		return err
	}
	return context.Cause(ctx)
}

// fenced tells whether a write of unknown fate may still land.
func fenced(storage block.Device) bool {
	s, ok := storage.(interface{ Fenced() bool })
	return ok && s.Fenced()
}

// volumeName is what a mark calls the volume.
func volumeName(storage block.Device) string {
	if s, ok := storage.(interface{ VolumeName() string }); ok {
		return s.VolumeName()
	}
	return storage.Info().Identity
}

// stamp changes when anybody writes a file, and is 0 for other storage.
func stamp(storage block.Device) uint64 {
	if s, ok := storage.(interface{ Stamp() uint64 }); ok {
		return s.Stamp()
	}
	return 0
}
