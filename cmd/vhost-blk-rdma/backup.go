package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/job"
)

// exitNoCheckpoint is the exit code of backup begin when only a full backup is possible.
const exitNoCheckpoint = exitCode(3)

func backupCommand() *cobra.Command {
	return parentCommand(command{
		name:     "backup",
		summary:  "Serve running disks over NBD, as they were at one instant",
		details:  "The name of a sidecar stands for all its disks.",
		examples: []string{program + " backup begin vm1 --nbd /run/vm1.nbd --checkpoint monday"},
	}, backupBeginCommand(), backupEndCommand())
}

// backupFlags bound what a backup may cost.
type backupFlags struct {
	scratchDir   string
	scratchLimit units.Size
	rate         rateFlag
}

func (f *backupFlags) register(fs *pflag.FlagSet) {
	fs.StringVar(&f.scratchDir, "scratch-dir", "", "`DIR` where the sidecar keeps the data that the guest overwrites (default that of the state file)")
	fs.VarPF(&f.scratchLimit, "scratch-limit", "", "fail when that data passes this `SIZE` (default half of the free space)").DefValue = ""
	fs.Var(&f.rate, "rate", "read at most this `SIZE` each second")
}

func (f *backupFlags) request(disks ...control.Status) (want *control.NewBackup, err error) {
	want = &control.NewBackup{ScratchLimit: uint64(f.scratchLimit), Rate: uint64(f.rate)}
	for _, d := range disks {
		want.Disks = append(want.Disks, d.Name)
	}
	if f.scratchDir != "" {
		want.ScratchDir, err = filepath.Abs(f.scratchDir)
	}
	return want, err
}

type backupBeginFlags struct {
	backupFlags
	link, checkpoint, since string
	idle                    time.Duration
	json                    bool
}

func backupBeginCommand() command {
	return command{
		name:     "begin",
		synopsis: "DISK... --nbd SOCKET [--since OLD] [FLAG...]",
		summary:  "Start a backup, and print each disk's NBD URI",
		details: "Each disk is an export with the disk's name; a single disk is also the default export. " +
			"The exit code is 3 if --since names a checkpoint that is broken or missing, so that a full backup is needed.",
		examples: []string{program + " backup begin vm1 --nbd /run/vm1.nbd --checkpoint tuesday --since monday"},
		setup: func(fs *pflag.FlagSet) action {
			f := &backupBeginFlags{idle: job.DefaultIdle}
			fs.StringVar(&f.link, "nbd", "", "path of the Unix `SOCKET`, which becomes a link to the sidecar's own")
			fs.StringVar(&f.checkpoint, "checkpoint", "", "record the blocks that change from this instant on, under this `NAME`")
			fs.StringVar(&f.since, "since", "", "serve the blocks that have changed since the checkpoint `NAME`, as qemu:dirty-bitmap:NAME")
			f.register(fs)
			fs.Var(positiveTime{&f.idle}, "idle-timeout", "fail when no client has read for this `TIME`")
			fs.BoolVar(&f.json, "json", false, "print the job as JSON")
			return f.run
		},
	}
}

func (f *backupBeginFlags) run(ctx context.Context, args []string) error {
	if len(args) == 0 {
		return usage.Errorf("name the disks, as in: %s backup begin vm1 --nbd /run/vm1.nbd", program)
	}
	client, disks, err := jobDisks(ctx, args)
	if err != nil {
		return err
	}
	for _, d := range disks {
		if err := checkEnded(ctx, client, d); err != nil {
			return err
		}
	}
	want, err := f.request(disks...)
	if err == nil && f.link != "" {
		want.Note, err = filepath.Abs(f.link)
	}
	if last, _ := disks[0].LastJob(""); err == nil && last.State != control.JobRunning { // which the sidecar explains better
		err = clearLink(want.Note)
	}
	if err != nil {
		return err
	}
	want.Checkpoint, want.Since, want.IdleSeconds = strings.TrimSpace(f.checkpoint), strings.TrimSpace(f.since), f.idle.Seconds()
	backup, err := startJob(ctx, client, backupPrefix, control.NewJob{Backup: want})
	if err != nil && control.CodeOf(err) == control.CodeNoCheckpoint {
		report(err)
		return exitNoCheckpoint
	} else if err != nil {
		return err
	}
	if err := f.makeLinks(backup, disks); err != nil {
		_, _ = cancelJob(ctx, client, backup.ID)
		return err
	}
	if f.json {
		return printJSON(os.Stdout, backup)
	}
	for _, name := range backup.Disks {
		socket := strings.NewReplacer("%2F", "/", "+", "%20").Replace(url.QueryEscape(cmp.Or(want.Note, backup.Socket)))
		fmt.Printf("nbd+unix:///%s?socket=%s\n", url.PathEscape(name), socket)
	}
	return nil
}

func (f *backupBeginFlags) makeLinks(backup control.Job, disks []control.Status) error {
	// A service cannot bind a socket outside its own folders.
	if link := backup.Note; link != "" && link != backup.Socket {
		if err := os.Symlink(backup.Socket, link); err != nil {
			return fmt.Errorf("--nbd %s: %w; name a path in a folder that this user can write", f.link, errors.Unwrap(err))
		}
	}
	for _, d := range disks {
		if err := tokenOf(d.Socket).set(backup.ID); err != nil {
			return err
		}
	}
	return nil
}

// clearLink removes what a backup or another server has left at a path, and nothing else.
func clearLink(path string) error {
	if _, err := os.Lstat(path); err != nil {
		return nil // making the link will tell
	}
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return os.Remove(path)
	}
	if err == nil && info.Mode().Type() == fs.ModeSocket {
		conn, err := net.Dial("unix", path)
		if errors.Is(err, syscall.ECONNREFUSED) {
			return os.Remove(path)
		} else if err == nil {
			_ = conn.Close()
		}
	}
	return usage.Errorf("--nbd %s exists, and is in use or no socket; choose another path", path)
}

func backupEndCommand() command {
	return command{
		name:     "end",
		synopsis: "DISK...",
		summary:  "End a backup; the exit code says whether it can be trusted",
		details: "Keep what the NBD client has read only if this exits with 0. The backup's checkpoint then counts; otherwise it is dropped, " +
			"and the older ones stay. It ends the backup for all its disks.",
		examples: []string{program + " backup end vm1"},
		setup: func(fs *pflag.FlagSet) action {
			cancel := fs.Bool("cancel", false, "drop the backup and its checkpoint, since the client has failed; this also stops an export")
			return func(ctx context.Context, args []string) error { return endBackups(ctx, args, *cancel) }
		},
	}
}

func endBackups(ctx context.Context, names []string, cancel bool) error {
	if len(names) == 0 {
		return usage.Errorf("name the disks, as in: %s backup end vm1", program)
	}
	client, disks, err := jobDisks(ctx, names)
	if err != nil {
		return err
	}
	var failures []error
	seen := map[string]bool{}
	for _, d := range disks {
		token := tokenOf(d.Socket)
		backup, _ := d.LastJob(control.KindBackup)
		id := token.id()
		// An export and the API leave no token.
		if backup.State == control.JobRunning && (cancel || id == "" && !strings.HasPrefix(backup.ID, exportPrefix)) {
			id = backup.ID
		}
		if id != "" && !seen[id] {
			seen[id] = true
			failures = append(failures, endBackup(ctx, client, id, cancel))
		}
		token.remove()
	}
	if len(seen) == 0 && !cancel {
		return fmt.Errorf("no backup of %s is running", control.Printable(disks[0].Name))
	}
	return errors.Join(failures...)
}

func endBackup(ctx context.Context, client *control.Client, id string, cancel bool) error {
	backup, err := client.Job(ctx, id)
	switch {
	case err != nil && control.CodeOf(err) != control.CodeNotFound:
		return err
	case err != nil && cancel:
		return nil
	case err != nil:
		return errors.New("the backup has failed with a restart of the sidecar; repeat it")
	case cancel:
		_, err = client.CancelJob(ctx, id)
	default:
		err = finishBackup(ctx, client, id)
	}
	if target, _ := os.Readlink(backup.Note); target == backup.Socket {
		_ = os.Remove(backup.Note)
	}
	for _, name := range backup.Disks {
		if d, err := client.Disk(ctx, name); err == nil && tokenOf(d.Socket).id() == id {
			tokenOf(d.Socket).remove()
		}
	}
	return err
}

func finishBackup(ctx context.Context, client *control.Client, id string) error {
	backup, err := client.ChangeJob(ctx, id, control.JobChange{Finish: true})
	if err == nil && backup.State != control.JobDone {
		return cmp.Or(backup.Err(), errors.New("the backup was canceled"))
	}
	return err
}
