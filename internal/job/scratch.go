package job

import (
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

const scratchCure = "give the backup more with --scratch-dir or --scratch-limit, or take it when the guest writes less"

// scratchSpace is where one backup keeps old data.
type scratchSpace struct {
	dir   string
	limit uint64
	used  atomic.Uint64
}

// newScratchSpace leaves half of the free space by default, since the state files may need it.
func newScratchSpace(dir string, limit uint64) (*scratchSpace, error) {
	var fs unix.Statfs_t
	if err := unix.Statfs(dir, &fs); err != nil {
		return nil, fmt.Errorf("the scratch folder %s: %w; name another with --scratch-dir", dir, err)
	}
	if limit == 0 {
		limit = fs.Bavail * uint64(fs.Bsize) / 2
	}
	return &scratchSpace{dir: dir, limit: limit}, nil
}

// scratchFile is one disk's part. It is sparse and has no name, so a crash leaves nothing.
type scratchFile struct {
	*os.File
	space *scratchSpace
}

func (s *scratchSpace) create(size uint64) (scratchFile, error) {
	file, err := os.CreateTemp(s.dir, ".scratch-")
	if err == nil {
		if err = os.Remove(file.Name()); err == nil {
			err = file.Truncate(int64(size))
		}
		if err != nil {
			_ = file.Close()
		}
	}
	if err != nil {
		err = fmt.Errorf("make the backup's scratch file: %w; name a folder that the sidecar can write with --scratch-dir", err)
	}
	return scratchFile{file, s}, err
}

func (f scratchFile) WriteAt(data []byte, offset int64) (int, error) {
	if s := f.space; s.used.Add(uint64(len(data))) > s.limit {
		return 0, fmt.Errorf("the guest has overwritten more than the %s of scratch space; %s", units.FormatSize(s.limit), scratchCure)
	}
	n, err := f.File.WriteAt(data, offset)
	if err != nil {
		err = fmt.Errorf("the scratch space failed: %w; %s", err, scratchCure)
	}
	return n, err
}
