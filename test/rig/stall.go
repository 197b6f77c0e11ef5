package rig

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

// StallingDisk is a target's disk that can stop answering, and can keep a write
// back while later ones overtake it.
//
// It is a dm-switch device with three paths to the same disk. One is direct, and
// two pass a dm-linear device, which queues its I/O while suspended. A switch
// changes paths without waiting for what is open, which a new table would not.
type StallingDisk struct {
	t      testing.TB
	name   string
	device string
	pool   *fullPool // Set by NamespaceOptions.Fillable.
}

// The switch's paths, in the order of its table.
const (
	directPath = iota
	stallPath
	holdPath
	fullPath
)

func newStallingDisk(t testing.TB, below string, size int64, fillable bool) *StallingDisk {
	t.Helper()
	d := &StallingDisk{t: t, name: fmt.Sprintf("rig%d-%d", os.Getpid(), nextID())}
	Run(t, "modprobe", "dm-switch")
	sectors, paths := size/512, below+" 0"
	for _, path := range []int{stallPath, holdPath} {
		paths += " " + d.create(d.gate(path), fmt.Sprintf("0 %d linear %s 0", sectors, below)) + " 0"
	}
	count := fullPath
	if fillable {
		d.pool = newFullPool(d, below, sectors)
		count, paths = count+1, paths+" "+d.pool.volume+" 0"
	}
	// The whole disk is one region of the switch.
	d.device = d.create(d.name, fmt.Sprintf("0 %d switch %d %[1]d 0 %[3]s", sectors, count, paths))
	return d
}

// Device is the disk's path.
func (d *StallingDisk) Device() string { return d.device }

// create returns the kernel's name for the device, since the lab runs no udev.
func (d *StallingDisk) create(name, table string) string {
	d.t.Helper()
	d.dmsetup("create", name, "--table", table)
	return "/dev/" + strings.TrimSpace(d.dmsetup("info", "--columns", "--noheadings", "--options", "blkdevname", name))
}

func (d *StallingDisk) gate(path int) string { return fmt.Sprint(d.name, "-gate", path) }

func (d *StallingDisk) dmsetup(args ...string) string {
	d.t.Helper()
	return Run(d.t, "dmsetup", append([]string{"--noudevsync"}, args...)...)
}

func (d *StallingDisk) remove() {
	d.t.Helper()
	d.dmsetup("remove", "--retry", d.name, d.gate(stallPath), d.gate(holdPath))
	if d.pool != nil {
		d.pool.remove()
	}
}

func (d *StallingDisk) route(path int) {
	d.t.Helper()
	d.dmsetup("message", d.name, "0", "set_region_mappings", fmt.Sprint("0:", path))
}

func (d *StallingDisk) block(path int) {
	d.t.Helper()
	d.dmsetup("suspend", "--nolockfs", d.gate(path))
	d.route(path)
}

func (d *StallingDisk) writing() bool {
	d.t.Helper()
	readsAndWrites := readAttribute(d.t, "/sys/block/"+strings.TrimPrefix(d.device, "/dev/")+"/inflight")
	return strings.Fields(readsAndWrites)[1] != "0"
}

// Hold calls submit, which must start a write, and keeps that write from the disk
// until Release. Later I/O passes it. No other write may be open.
func (d *StallingDisk) Hold(submit func()) {
	d.t.Helper()
	d.block(holdPath)
	submit()
	Eventually(d.t, "the write to reach the target's disk", d.writing)
	d.route(directPath)
}

// Release lets the held write land, and waits until no write is open.
func (d *StallingDisk) Release() {
	d.t.Helper()
	d.dmsetup("resume", d.gate(holdPath))
	Eventually(d.t, "the held write to land", func() bool { return !d.writing() })
}

// Stall makes all new I/O wait.
func (d *StallingDisk) Stall() {
	d.t.Helper()
	d.block(stallPath)
}

// Resume undoes Stall. A write that Hold keeps back stays so.
func (d *StallingDisk) Resume() {
	d.t.Helper()
	d.route(directPath)
	d.dmsetup("resume", d.gate(stallPath))
}

// Overtake lets new I/O pass what Stall has caught, which waits until Resume.
func (d *StallingDisk) Overtake() {
	d.t.Helper()
	d.route(directPath)
}

// Busy reports whether any read or write is open on the disk.
func (d *StallingDisk) Busy() bool {
	d.t.Helper()
	open := strings.Fields(readAttribute(d.t, "/sys/block/"+strings.TrimPrefix(d.device, "/dev/")+"/inflight"))
	return open[0] != "0" || open[1] != "0"
}
