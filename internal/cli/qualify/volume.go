package qualify

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

const (
	// spared is the start of the volume, which a run never writes. Partition tables and
	// file systems begin there, so a volume on which it is blank is most likely unused,
	// and stays so for the next run.
	spared = units.MiB
	// largestRange is the most of the volume that the verifying loads cover.
	largestRange = 32 * units.MiB
)

// fatal is an error that ends the run, and says nothing about the settings in use.
type fatal struct{ error }

func (f fatal) Unwrap() error { return f.error }

func isFatal(err error) bool { return errors.As(err, new(fatal)) }

func (r *run) inUse(other string) error {
	return fatal{fmt.Errorf("the volume is in use or wanted by %s; give qualify a scratch volume, "+
		"or if that user is gone, run: vhost-blk-rdma volume release --target %v", other, r.Target)}
}

func (r *run) leftReserved() error {
	return fatal{fmt.Errorf("the volume may still be reserved, because the target did not confirm the last writes; "+
		"once it answers, run: vhost-blk-rdma volume release --target %v", r.Target)}
}

// checkFree refuses a volume that anybody holds, waits for or has paused on. A sidecar
// would take over from a dead or paused VM, whose data a test must not destroy.
func (r *run) checkFree(ctx context.Context) (nvme.VolumeStatus, error) {
	v, err := nvme.InspectVolume(ctx, r.inspector.Dialer(r.Target), r.NVMe)
	switch {
	case err != nil:
		return v, fatal{err}
	case nvmeof.User(v) != "":
		return v, r.inUse(nvmeof.User(v))
	}
	return v, nil
}

// chooseVolume names the volume by its identifier from here on, so that no other can
// take its place between two sessions.
func (r *run) chooseVolume(ctx context.Context) (err error) {
	if r.volume, err = r.checkFree(ctx); err != nil {
		return err
	}
	r.NVMe.Volume, r.NVMe.NamespaceID = r.volume.ID, 0
	if r.volume.ID == "" {
		r.NVMe.NamespaceID = r.volume.NamespaceID
	}
	if r.volume.Size < 2*spared {
		return fmt.Errorf("the volume has only %s; give qualify one of at least %s", units.FormatSize(r.volume.Size), units.FormatSize(2*spared))
	}
	return nil
}

// rangeLength is in whole mebibytes, which suit any size of block.
func (r *run) rangeLength() uint64 {
	return min(r.volume.Size-spared, largestRange) / units.MiB * units.MiB
}

// prepareVolume reads what the run needs to know of the volume's contents.
func (r *run) prepareVolume(ctx context.Context) (err error) {
	switch {
	case !r.Overwrite:
		r.leaveOut("Writes, discards, Write Zeroes and a reconnect under writes were not verified, and writes not measured: give --overwrite.")
		if r.contents, err = r.readTwice(ctx, r.rangeLength()); err == nil && isBlank(r.contents) {
			r.leaveOut("Data that is read from the wrong place would go unnoticed, because the start of the volume holds only zeroes.")
		}
	case r.volume.Protection != nvme.ProtectionReservation && !r.Force:
		var start []byte
		if start, err = r.readTwice(ctx, spared); err == nil && !isBlank(start) {
			err = errors.New("the volume holds data, and has no reservations to show whether a paused VM or another host is using it; " +
				"if none is, add --force")
		}
	}
	return err
}

func isBlank(data []byte) bool { return bytes.Count(data, []byte{0}) == len(data) }

// readTwice reads the start of the volume through the bounce pool.
func (r *run) readTwice(ctx context.Context, length uint64) ([]byte, error) {
	first, second := make([]byte, length), make([]byte, length)
	_, err := r.withSession(ctx, plainest, false, func(s *session) error {
		vm, err := s.attach(frontend.Options{Memory: frontend.MemoryOptions{Size: 4 * units.MiB}})
		if err != nil {
			return err
		}
		defer vm.Close()
		if _, err = vm.ReadAt(first, 0); err == nil {
			_, err = vm.ReadAt(second, 0)
		}
		return err
	})
	switch {
	case isFatal(err):
		return nil, err
	case err != nil:
		return nil, fmt.Errorf("read the volume with %v: %w", plainest, err)
	case !bytes.Equal(first, second):
		return nil, errors.New("two reads of the volume differ: either somebody is writing to it, or the adapter or the target returns wrong data")
	}
	return first, nil
}
