package job

import (
	"context"
	"fmt"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/mark"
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

// flushCaches makes every write durable that has ended. A file needs none, since a backup
// and a checkpoint end with the host whose memory is its cache.
func flushCaches(ctx context.Context, storage block.Device) error {
	if s, ok := storage.(interface{ FlushCaches(context.Context) error }); ok {
		if err := s.FlushCaches(ctx); err != nil {
			return fmt.Errorf("flush the target's cache: %w; see the disk's status, and try again", err)
		}
	}
	return nil
}

var errAttached = control.CodeInUse.Errorf("the volume is in use by a VM on this host, which may be paused or only read it; shut that VM down")

// otherVMs tells whether other sidecars on this host have VMs on the volume.
func otherVMs(storage block.Device) (readers, writers bool) {
	if s, ok := storage.(interface{ OtherVMs() (bool, bool) }); ok {
		return s.OtherVMs()
	}
	return false, false
}

// fenced tells whether a write of unknown fate may still land.
func fenced(storage block.Device) bool {
	s, ok := storage.(interface{ Fenced() bool })
	return ok && s.Fenced()
}

func volumeNames(storage block.Device) mark.Names {
	if s, ok := storage.(interface{ VolumeNames() mark.Names }); ok {
		return s.VolumeNames()
	}
	return mark.Names{storage.Info().Identity, storage.Info().Identity}
}

// rival describes the writer for which storage is waiting, if any.
func rival(storage block.Device) string {
	if s, ok := storage.(interface{ Rival() string }); ok {
		return s.Rival()
	}
	return ""
}

// stamp changes when anybody writes a file, and is 0 for other storage.
func stamp(storage block.Device) uint64 {
	if s, ok := storage.(interface{ Stamp() uint64 }); ok {
		return s.Stamp()
	}
	return 0
}
