// Package image copies disk images to and from an NBD export, by running qemu-img.
//
// An image is untrusted: its header can name any file of the host, and a guest can write
// such a header into a raw disk. So [Inspect] settles the format once, and refuses an
// image that refers to other files.
//
// Files are passed by absolute path, which qemu-img never takes for an option, a protocol
// or JSON.
package image

import (
	"context"
	"fmt"
)

// Image is an image that [Inspect] has accepted.
type Image struct {
	Path   string // absolute
	Format string // as qemu-img names it
	Size   uint64 // the virtual size
}

// CopyTo copies the image onto the start of the default export of the NBD server on the
// Unix socket. The export may be larger. If zeroed, it is known to read as zeroes already;
// otherwise holes arrive as write-zeroes. progress may be nil.
//
// The caller flushes the export, since qemu-img does not report a flush that fails.
func (i Image) CopyTo(ctx context.Context, socket string, zeroed bool, progress func(fraction float64)) error {
	// -n uses the export as it is, and -W lets writes overlap in time.
	args := []string{"-n", "-W", "-f", i.Format, "--target-image-opts"}
	if zeroed {
		args = append(args, "--target-is-zero")
	}
	if err := convert(ctx, progress, append(args, i.Path, exportOptions(socket))...); err != nil {
		return fmt.Errorf("copying %s: %w", i.Path, err)
	}
	return nil
}
