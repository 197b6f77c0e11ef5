package rig

import (
	"fmt"
	"strings"
)

// fullPool is a dm-thin pool whose only block is taken, and a volume in it. The
// volume's external origin is the real disk, so it reads as that disk does, and
// every write to it needs a new block and fails with ENOSPC.
//
// A loop device on a full file system would be simpler, but can cut a write short.
type fullPool struct {
	disk   *StallingDisk
	volume string
	names  []string // of its mapped devices, from the top down
	loops  []string
}

func newFullPool(d *StallingDisk, origin string, sectors int64) *fullPool {
	d.t.Helper()
	const blockSectors = 128
	pool, filler, volume := d.name+"-pool", d.name+"-filler", d.name+"-volume"
	p := &fullPool{disk: d, names: []string{volume, filler, pool}}
	for _, size := range []int64{4 << 20, blockSectors * 512} { // metadata and data
		p.loops = append(p.loops, strings.TrimSpace(Run(d.t, "losetup", "--find", "--show", File(d.t, size))))
	}
	Run(d.t, "modprobe", "dm-thin-pool")
	device := d.create(pool, fmt.Sprintf("0 %d thin-pool %s %s %[1]d 0 1 error_if_no_space", blockSectors, p.loops[0], p.loops[1]))
	d.dmsetup("message", pool, "0", "create_thin 0")
	d.dmsetup("message", pool, "0", "create_thin 1")
	Run(d.t, "dd", "if=/dev/zero", "bs=4096", "count=1", "conv=nocreat,fsync",
		"of="+d.create(filler, fmt.Sprintf("0 %d thin %s 0", blockSectors, device)))
	p.volume = d.create(volume, fmt.Sprintf("0 %d thin %s 1 %s", sectors, device, origin))
	return p
}

func (p *fullPool) remove() {
	p.disk.t.Helper()
	p.disk.dmsetup(append([]string{"remove", "--retry"}, p.names...)...)
	Run(p.disk.t, "losetup", append([]string{"--detach"}, p.loops...)...)
}

// Fill makes every write fail for lack of space, while reads go on. It needs
// NamespaceOptions.Fillable.
func (d *StallingDisk) Fill() {
	d.t.Helper()
	d.route(fullPath)
}

// Free undoes Fill.
func (d *StallingDisk) Free() {
	d.t.Helper()
	d.route(directPath)
}
