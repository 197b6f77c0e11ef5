package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/progress"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/hook"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

type moveFlags struct {
	storageFlags
	rate                        rateFlag
	force, noWait, cancel, json bool
	rateGiven                   bool
}

func moveCommand() command {
	return command{
		name:     "move",
		synopsis: "DISK --target URL [--force]",
		summary:  "Move a disk to another volume or a file, while its VM runs",
		details: "It waits until the move is done, and then edits the settings file or the domain's metadata. An interrupt cancels the move. " +
			"The old volume is marked, so that no sidecar serves it again. Repeat the command to wait for a move that runs, to change its rate, or to finish the edit.",
		examples: []string{
			program + " move vm1 --target nvme+tcp://192.0.2.2/" + exampleVolume + " --rate 200M",
			program + " move vm1 --cancel",
		},
		suggestFor: []string{"migrate", "mirror", "blockcopy"},
		setup: func(fs *pflag.FlagSet) action {
			f := new(moveFlags)
			f.register(fs, "the new volume")
			fs.BoolVar(&f.force, "force", false, "overwrite a volume that holds data")
			fs.Var(&f.rate, "rate", "copy at most this `SIZE` each second, beside what the guest writes")
			fs.BoolVar(&f.noWait, "no-wait", false, "return once the move has begun")
			fs.BoolVar(&f.cancel, "cancel", false, "cancel the disk's move, so that it stays where it is")
			fs.BoolVar(&f.json, "json", false, "print the job as JSON")
			return func(ctx context.Context, args []string) error {
				f.rateGiven = fs.Changed("rate")
				return f.run(ctx, args)
			}
		},
	}
}

func (f *moveFlags) run(ctx context.Context, args []string) error {
	if len(args) != 1 {
		return usage.Errorf("name one disk, as in: %s move vm1 --target URL", program)
	}
	var urls []nvmeof.URL
	var file string
	var err error
	if !f.cancel && (f.given() || !f.rateGiven) {
		if urls, file, err = f.parse(); err != nil {
			return err
		}
	}
	client, disk, err := jobDisk(ctx, args[0])
	if err != nil {
		return err
	}
	want := &control.NewMove{Disk: disk.Name, Targets: nvmeof.Strings(urls), File: file, Force: f.force, Rate: uint64(f.rate)}
	target := append(want.Targets, file)[0]
	move, _ := disk.LastJob(control.KindMove)
	switch running := move.State == control.JobRunning; {
	case target == "" && !running:
		return fmt.Errorf("no move of %s is running", control.Printable(disk.Name))
	case f.cancel:
		if move, err = client.CancelJob(ctx, move.ID); err == nil && move.State != control.JobDone {
			return f.print(move)
		}
	case running && cmp.Or(target, move.Target) == move.Target:
		if f.rateGiven {
			move, err = client.ChangeJob(ctx, move.ID, control.JobChange{Rate: &want.Rate})
		}
	case target == disk.Target && (move.Target == target || disk.SettingsOutdated || hook.ThisHost().DomainOf(disk.Socket) != ""):
		move = control.Job{Kind: control.KindMove, Disks: []string{disk.Name}, State: control.JobDone, Target: target}
	case file != "" && hook.ThisHost().DomainOf(disk.Socket) != "":
		return usage.Errorf("a domain's metadata cannot name a file of this host; move the disk to a volume, or export it")
	default:
		move, err = startJob(ctx, client, movePrefix, control.NewJob{Move: want})
	}
	if err != nil {
		return err
	}
	if move.State == control.JobRunning && (f.noWait || target == "") {
		return f.print(move)
	}
	if move, err = awaitMove(ctx, client, move); err != nil {
		return err
	}
	return errors.Join(f.print(move), noteMove(context.WithoutCancel(ctx), client, disk.Name))
}

func (f *moveFlags) print(move control.Job) error {
	if f.json {
		return printJSON(os.Stdout, move)
	}
	text := move.String()
	switch {
	case move.ID == "":
		text = "the disk is on " + move.Target + " already"
	case move.State == control.JobDone:
		text += "; the switch-over held I/O for " + units.FormatDuration(time.Duration(move.PauseSeconds*float64(time.Second)))
	}
	_, err := fmt.Println(control.Printable(text))
	return err
}

// awaitMove returns a move that is done, or else an error.
func awaitMove(ctx context.Context, client *control.Client, move control.Job) (_ control.Job, err error) {
	meter := progress.New(os.Stderr)
	defer meter.End()
	for id, delay := move.ID, 5*time.Millisecond; move.State == control.JobRunning && err == nil; delay = min(delay*5/4, 200*time.Millisecond) {
		if move.Phase == control.PhaseChecking && move.DoneBytes > 0 || move.Phase == control.PhaseCopying {
			meter.Show(move.Phase, move.Progress(), move.TotalBytes)
		}
		select {
		case <-time.After(delay):
			move, err = client.Job(context.WithoutCancel(ctx), id)
		case <-ctx.Done():
			move, err = cancelJob(ctx, client, id)
		}
	}
	switch {
	case err != nil:
		return move, fmt.Errorf("%w; status shows which volume is the disk, and the same command moves it or finishes the edit of its settings", err)
	case move.State != control.JobDone:
		return move, cmp.Or(move.Err(), errors.New("the move was canceled, and the disk stays where it was"))
	case move.ID != "":
		meter.Show(control.PhaseCopying, 1, move.TotalBytes)
	}
	return move, nil
}

// noteMove edits whatever will start the disk next, which the sidecar itself may not write.
func noteMove(ctx context.Context, client *control.Client, name string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	disk, err := client.Disk(ctx, name)
	if err != nil {
		return err
	}
	values := map[string][]string{"target": disk.Settings["target"], "blk-file": disk.Settings["blk-file"]}
	if size := disk.Settings["logical-block-size"]; size != nil {
		values["logical-block-size"] = size
	}
	cure := "give it"
	for _, key := range []string{"target", "blk-file", "logical-block-size"} {
		for _, value := range values[key] {
			cure += " --" + key + " " + qemu.ShellQuote(value)
		}
	}

	if domain := hook.ThisHost().DomainOf(disk.Socket); domain != "" {
		found, err := qemu.FindDomain(ctx, "qemu:///system", domain)
		if err == nil {
			err = hook.ThisHost().NoteMove(ctx, found, disk.Name, values)
		}
		if err != nil {
			return fmt.Errorf("the disk has moved, but the metadata of the domain %s names the old volume, so it can neither migrate nor start again: %w; repeat this command", domain, err)
		}
		fmt.Fprintln(os.Stderr, "updated the metadata of the domain", control.Printable(domain))
		return nil
	}
	if !disk.Status.SettingsOutdated {
		return nil
	}
	// The sidecar follows its record of the move, so stale settings are no failure on this host.
	if err := editSettings(ctx, client, disk, values); err != nil {
		fmt.Fprintf(os.Stderr, "%s: warning: %s; wherever the disk is started, %s\n", program, control.Printable(strings.ReplaceAll(err.Error(), "\n", "; ")), control.Printable(cure))
	}
	return nil
}

func editSettings(ctx context.Context, client *control.Client, disk control.DiskInfo, values map[string][]string) error {
	sidecar, err := client.Info(ctx)
	if err != nil {
		return err
	} else if sidecar.SettingsFile == "" || disk.Origin != control.OriginSettings {
		return errors.New("the sidecar's command line still names the old volume")
	}
	section := disk.Name
	if disk.Status.Sidecar == "" {
		section = ""
	}
	if err := settings.Edit(sidecar.SettingsFile, section, values); err != nil {
		return fmt.Errorf("cannot edit %s: %w", sidecar.SettingsFile, err)
	}
	fmt.Fprintln(os.Stderr, "updated", control.Printable(sidecar.SettingsFile))
	if disk, err = client.Update(ctx, disk.Name, control.Change{Reload: true}); err == nil && disk.Status.SettingsOutdated {
		err = errors.New("the sidecar's command line or environment still names the old volume")
	}
	return err
}
