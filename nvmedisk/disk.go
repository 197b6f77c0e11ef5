// Package nvmedisk opens a volume on NVMe over Fabrics from its URLs, as a
// [block.Device] for package vhostuser to serve.
//
// It joins packages nvme and rdmaclient as the command does, with the same defaults
// for safety: one VM writes the volume at a time, one process has the state file, and
// guest memory is registered only in ways that have passed the device's self-test.
package nvmedisk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/block"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmetcp"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/statelock"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// handoverTime lets a process that is stopping finish its requests and end its connections.
const handoverTime = vhostuser.DefaultStopTimeout + 5*time.Second

// Options configure a [Disk]. The zero value is a safe one.
type Options struct {
	// NVMe must leave Subsystem, NamespaceID, Volume, StateFile and Memory to [Open].
	// Its ReadOnly also makes the disk read-only to the guest.
	NVMe nvme.Options
	// RDMA's Source and Copy apply to NVMe/TCP too.
	RDMA rdmaclient.Options
	// HeaderDigest and DataDigest turn on NVMe/TCP's checksums.
	HeaderDigest, DataDigest bool
	// Logger is used where NVMe or RDMA has none of its own.
	Logger *zap.Logger
}

// Disk is an [nvme.Host] together with its transports and the lock on its state file.
type Disk struct {
	*nvme.Host
	rdma     *rdmaclient.Client
	readOnly bool
	close    func() error
}

// Open connects to a volume. Each URL is one path to it:
//
//	nvme+rdma://HOST[:PORT]/SUBNQN[/uuid.UUID|/eui.HEX|/NSID]
//	nvme+tcp://HOST[:PORT]/SUBNQN[/uuid.UUID|/eui.HEX|/NSID]
//
// The state file keeps the disk's identity, its claim to the volume and its fences for
// the next process. Give each disk its own, in a folder that outlives a reboot. Open
// creates it, and waits up to 35 s for another process to let go of it.
//
// Open succeeds as [nvme.Open] does; with [nvme.Options.ConnectLater] it waits for a
// target that is down. ctx bounds only the opening.
func Open(ctx context.Context, urls []string, stateFile string, o Options) (*Disk, error) {
	paths, err := parsePaths(urls)
	if err != nil {
		return nil, err
	}
	if err := o.complete(paths, stateFile); err != nil {
		return nil, err
	}
	rdma, err := rdmaclient.New(o.RDMA)
	if err != nil {
		return nil, err
	}
	lock, err := statelock.Acquire(ctx, o.NVMe.StateFile, handoverTime, o.NVMe.Logger)
	if err != nil {
		_ = rdma.Close()
		return nil, err
	}
	release := func() error { return errors.Join(rdma.Close(), lock.Close()) }

	transports := nvmeof.Transports{RDMA: rdma, TCP: o.tcp()}
	var dialers []nvme.Dialer
	for _, u := range paths {
		dialers = append(dialers, transports.Dialer(u))
	}
	o.NVMe.Memory = rdma
	host, err := nvme.Open(ctx, dialers, o.NVMe)
	if err != nil {
		_ = release()
		return nil, err
	}
	d := &Disk{Host: host, rdma: rdma, readOnly: o.NVMe.ReadOnly}
	d.close = sync.OnceValue(func() error { return errors.Join(host.Close(), release()) })
	if err := host.Ready(ctx); err != nil {
		_ = d.Close()
		return nil, err
	}
	return d, nil
}

func parsePaths(urls []string) (paths []nvmeof.URL, err error) {
	if len(urls) == 0 {
		return nil, errors.New("the disk has no URL: give one for each path to its volume")
	}
	for _, text := range urls {
		u, err := nvmeof.Parse(text)
		if err != nil {
			return nil, err
		}
		if u.Transport == nvmeof.Null {
			return nil, fmt.Errorf("%q is not on a target: use a URL that begins with nvme+rdma:// or nvme+tcp://", text)
		}
		paths = append(paths, u)
	}
	return paths, nil
}

// complete fills in what Open's arguments decide, and checks the result.
func (o *Options) complete(paths []nvmeof.URL, stateFile string) (err error) {
	n := &o.NVMe
	switch {
	case stateFile == "":
		return errors.New("the disk has no state file, so its fences would not survive a crash: name one in a folder that outlives a reboot")
	case n.Subsystem != "" || n.NamespaceID != 0 || n.Volume != "" || n.StateFile != "" || n.Memory != nil:
		return errors.New("the options set one of NVMe.Subsystem, NamespaceID, Volume, StateFile and Memory, which Open derives from its arguments: leave them unset")
	}
	// The process may change its working directory while the disk is open.
	if n.StateFile, err = filepath.Abs(stateFile); err != nil {
		return fmt.Errorf("find the state file: %w; give its absolute path", err)
	}
	n.Name = cmp.Or(n.Name, n.StateFile)
	n.Logger, o.RDMA.Logger = cmp.Or(n.Logger, o.Logger, zap.NewNop()), cmp.Or(o.RDMA.Logger, o.Logger)
	if err := nvmeof.OneDisk(paths, n); err != nil {
		return err
	}
	return n.Check()
}

func (o *Options) tcp() nvmetcp.Options {
	tcp := nvmetcp.Options{
		HeaderDigest: o.HeaderDigest, DataDigest: o.DataDigest,
		CopyAlways: o.RDMA.Copy == rdmaclient.CopyAlways, AvoidCopies: o.RDMA.Copy == rdmaclient.CopyAvoid,
	}
	if o.RDMA.Source.IsValid() {
		tcp.SourceAddress = o.RDMA.Source.String()
	}
	return tcp
}

// Info implements [block.Device].
func (d *Disk) Info() block.Info {
	info := d.Host.Info()
	info.ReadOnly = info.ReadOnly || d.readOnly
	return info
}

// RDMAStatus tells how guest memory is registered. [nvme.Host.Status] has the paths and the writer.
func (d *Disk) RDMAStatus() rdmaclient.Status { return d.rdma.Status() }

// Close ends the connections, releases guest memory and the RDMA devices, and then gives
// up the state file. Call it after serving has ended. Further calls do nothing.
func (d *Disk) Close() error { return d.close() }
