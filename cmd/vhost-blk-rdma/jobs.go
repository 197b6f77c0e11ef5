package main

import (
	"context"
	"crypto/rand"
	"strings"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// The commands' jobs have these prefixes in their names.
const (
	backupPrefix = "backup-"
	exportPrefix = "export-"
	movePrefix   = "move-"
)

// startPatience lets a job wait out the fences of a crash.
const startPatience = 2 * time.Minute

// jobDisks finds disks of one sidecar. The name of a sidecar stands for all its disks.
func jobDisks(ctx context.Context, names []string) (*control.Client, []control.Status, error) {
	sockets, err := resolveDisks(control.ThisHost(), names)
	if err != nil {
		return nil, nil, err
	}
	disks := control.Survey(ctx, sockets)
	for _, d := range disks {
		switch {
		case !d.Answered():
			return nil, nil, control.CodeUnreachable.Errorf("%s", control.Printable(d.Problems[0]))
		case d.PID != disks[0].PID:
			return nil, nil, usage.Errorf("%s and %s have different sidecars, so they cannot share an instant; serve a VM's disks from one, or name one disk at a time", disks[0].Name, d.Name)
		}
	}
	if len(disks) == 0 {
		return nil, nil, usage.Errorf("the sidecar %s has no disk", names[0])
	}
	return control.NewClient(sockets[0]), disks, nil
}

// jobDisk is jobDisks for a command that takes one.
func jobDisk(ctx context.Context, name string) (*control.Client, control.Status, error) {
	client, disks, err := jobDisks(ctx, []string{name})
	if err != nil {
		return nil, control.Status{}, err
	} else if len(disks) > 1 {
		return nil, control.Status{}, usage.Errorf("%[1]s is a sidecar with several disks; name one as %[1]s/DISK", name)
	}
	return client, disks[0], nil
}

// startJob leaves no job behind if it is interrupted.
func startJob(ctx context.Context, client *control.Client, prefix string, want control.NewJob) (control.Job, error) {
	id := prefix + strings.ToLower(rand.Text()[:10])
	limited, cancel := context.WithTimeout(ctx, startPatience)
	defer cancel()
	job, err := client.StartJob(limited, id, want)
	if limited.Err() != nil {
		_, _ = cancelJob(ctx, client, id)
	}
	return job, callError(err)
}

// cancelJob goes on after ctx has ended, since an interrupt is a reason to call it.
func cancelJob(ctx context.Context, client *control.Client, id string) (control.Job, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	return client.CancelJob(ctx, id)
}

// rateFlag is bytes a second, or 0 for no limit.
type rateFlag uint64

func (r *rateFlag) Set(text string) error {
	if text = strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)), "/s"); text == "off" {
		text = "0"
	}
	return (*units.Size)(r).Set(text)
}

func (r *rateFlag) String() string {
	if *r == 0 {
		return "off"
	}
	return units.Size(*r).String()
}

func (*rateFlag) Type() string { return "size" }
