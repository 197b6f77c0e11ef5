package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/digitalocean/go-qemu/qmp"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/bench"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

const (
	imageSize = units.GiB
	noJob     = "no job"
	pauseRow  = "switch-over"
)

// jobs measures backups and moves of files that lie in the page cache.
func (s *session) jobs() error {
	return each([]func() error{s.exports, s.mirrors, s.jobCosts, s.switchOvers}, func(step func() error) error {
		defer s.stopAll()
		return step()
	})
}

// writeImage makes a file with no hole and no run of zeroes.
func writeImage(path string) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = io.CopyN(file, rand.NewChaCha8([32]byte{}), imageSize)
	return errors.Join(err, file.Sync(), file.Close())
}

// onImage gives a backend a file of its own.
func (b *backend) onImage() *backend {
	b.file = b.socket + ".raw"
	b.prepare = func() error { return writeImage(b.socket + ".raw") }
	return b
}

// timed makes a method of something that moves the whole image.
func timed(copyAll func(*session, *backend) (time.Duration, error)) method {
	return func(s *session, b *backend, _ bench.Options) (gauge, error) {
		var took time.Duration
		return gauge{
			turn:  func(_, _ time.Duration) (err error) { took, err = copyAll(s, b); return err },
			take:  func() (values, error) { return values{"mib_per_s": imageSize / units.MiB / took.Seconds()}, nil },
			close: func() error { return nil },
		}, nil
	}
}

func (s *session) startJob(b *backend, want control.NewJob) (control.Job, error) {
	return control.NewClient(b.socket).StartJob(s.ctx, fmt.Sprint("job", rand.Uint64()), want)
}

func (s *session) beginBackup(b *backend, checkpoint string) (control.Job, error) {
	return s.startJob(b, control.NewJob{Backup: &control.NewBackup{Disks: []string{control.Name(b.socket)}, Checkpoint: checkpoint}})
}

func (s *session) endBackup(b *backend, backup control.Job) error {
	backup, err := control.NewClient(b.socket).ChangeJob(s.ctx, backup.ID, control.JobChange{Finish: true})
	return cmp.Or(err, backup.Err())
}

// withCheckpoint makes one for each load, since none outlives its VM.
func (s *session) withCheckpoint(b *backend) *backend {
	b.attached = func() error {
		backup, err := s.beginBackup(b, "bench")
		if err != nil {
			return err
		}
		return s.endBackup(b, backup)
	}
	return b
}

func nbdURI(b *backend) string { return "nbd+unix:///?socket=" + b.socket + control.NBDSuffix }

// exports has all backends serve one file.
func (s *session) exports() error {
	image := s.dir + "/export.raw"
	first := s.fileSidecar(ours, s.program(product), image)
	first.prepare = func() error { return writeImage(image) }
	peers := s.daemonsWith(func(b *backend) []string {
		b.ready = b.socket + control.NBDSuffix
		return []string{
			"--blockdev", "file,node-name=disk,read-only=on,locking=off,aio=io_uring,filename=" + image,
			"--nbd-server", "addr.type=unix,addr.path=" + b.ready, "--export", "nbd,id=disk,name=,node-name=disk", // 7.2 aborts on an I/O thread
		}
	})
	client := func(program string, args ...string) method {
		return timed(func(s *session, b *backend) (took time.Duration, err error) {
			if b.sidecar {
				backup, err := s.beginBackup(b, "")
				if err != nil {
					return 0, err
				}
				defer s.endBackup(b, backup) //nolint:errcheck // the client would have failed too
			}
			began := time.Now()
			_, err = output(program, slices.Insert(slices.Clone(args), len(args)-1, nbdURI(b))...)
			return time.Since(began), err
		})
	}
	once := s.load(1, oneTurn)
	return s.give([]work{
		{"NBD export, to nbdcopy", client("nbdcopy", "null:"), once},
		{"NBD export, to nbdcopy with one connection", client("nbdcopy", "-C1", "null:"), once},
		{"NBD export, to qemu-img convert", client("qemu-img", "convert", "-n", "-f", "raw", "--target-image-opts", fmt.Sprint("driver=null-co,size=", imageSize)), once},
	}, append([]*backend{first}, peers...)...)
}

// mirrors moves each backend's disk to a new file, again and again.
func (s *session) mirrors() error {
	first := s.imageSidecar(ours, s.program(product))
	peers := s.daemonsWith(func(b *backend) []string {
		return []string{
			"--blockdev", "file,node-name=node0,aio=io_uring,filename=" + b.onImage().file,
			"--chardev", "socket,id=qmp,server=on,wait=off,path=" + b.socket, "--monitor", "qmp",
		}
	})
	return s.row("Mirror to a new file", timed(func(s *session, b *backend) (took time.Duration, err error) {
		began := time.Now()
		if b.sidecar {
			_, err = s.move(b)
		} else {
			err = daemonMirror(b)
		}
		return time.Since(began), cmp.Or(err, b.noteMove())
	}), s.load(1, oneTurn), append([]*backend{first}, peers...)...)
}

func (b *backend) nextFile() string { return fmt.Sprint(b.socket, ".raw", b.moves+1) }

// noteMove deletes the file that the disk has left.
func (b *backend) noteMove() error {
	old := b.file
	b.file = b.nextFile()
	b.moves++
	return os.Remove(old)
}

func (s *session) startMove(b *backend) (control.Job, error) {
	return s.startJob(b, control.NewJob{Move: &control.NewMove{Disk: control.Name(b.socket), File: b.nextFile()}})
}

func (s *session) move(b *backend) (control.Job, error) {
	move, err := s.startMove(b)
	for err == nil && move.State == control.JobRunning {
		time.Sleep(2 * time.Millisecond)
		move, err = control.NewClient(b.socket).Job(s.ctx, move.ID)
	}
	return move, cmp.Or(err, move.Err())
}

// daemonMirror ends, as a move does, with the disk on a destination that has been flushed.
func daemonMirror(b *backend) error {
	if err := errors.Join(os.WriteFile(b.nextFile(), nil, 0o600), os.Truncate(b.nextFile(), imageSize)); err != nil {
		return err
	}
	monitor, err := qmp.NewSocketMonitor("unix", b.socket, patience)
	if err == nil {
		err = monitor.Connect()
	}
	if err != nil {
		return err
	}
	defer monitor.Disconnect() //nolint:errcheck // the work is done
	type object = map[string]any
	var answer []byte
	run := func(command string, arguments object) {
		if request, _ := json.Marshal(object{"execute": command, "arguments": arguments}); err == nil {
			answer, err = monitor.Run(request)
		}
	}
	await := func(status string) {
		for jobs := (struct {
			Return []struct{ Status, Error string }
		}{}); err == nil; time.Sleep(2 * time.Millisecond) {
			run("query-jobs", object{})
			if err = cmp.Or(err, json.Unmarshal(answer, &jobs)); err == nil && jobs.Return[0].Error != "" {
				err = errors.New(jobs.Return[0].Error)
			} else if err == nil && jobs.Return[0].Status == status {
				return
			}
		}
	}
	from, to := fmt.Sprint("node", b.moves), fmt.Sprint("node", b.moves+1)
	run("blockdev-add", object{"driver": "file", "node-name": to, "aio": "io_uring", "filename": b.nextFile()})
	run("blockdev-mirror", object{"job-id": "move", "device": from, "target": to, "sync": "full", "auto-dismiss": false})
	await("ready")
	run("job-complete", object{"id": "move"})
	await("concluded")
	run("job-dismiss", object{"id": "move"})
	run("blockdev-del", object{"node-name": from})
	return err
}

// jobCosts begins a job for each turn, so a backup has saved nothing yet.
func (s *session) jobCosts() error {
	plain, backedUp, moved := s.imageSidecar(noJob, s.program(product)), s.imageSidecar("backup", s.program(product)), s.imageSidecar("move", s.program(product))
	backedUp.during = func() (func() error, error) {
		backup, err := s.beginBackup(backedUp, "")
		if err != nil {
			return nil, err
		}
		client := exec.Command("nbdcopy", nbdURI(backedUp), "null:")
		return func() error {
			_, _ = client.Process.Kill(), client.Wait()
			return s.endBackup(backedUp, backup)
		}, client.Start()
	}
	moved.during = func() (func() error, error) {
		move, err := s.startMove(moved)
		return func() error {
			move, err := control.NewClient(moved.socket).CancelJob(s.ctx, move.ID)
			if err == nil && move.State != control.JobCanceled {
				return fmt.Errorf("the move did not last for its turn: %v", move)
			}
			return cmp.Or(err, s.until("the move to delete its file", func() (bool, error) {
				_, missing := os.Stat(moved.nextFile())
				return missing != nil, nil
			}))
		}, err
	}
	short := func(o *bench.Options) { o.Warmup, o.Duration = 20*time.Millisecond, 320*time.Millisecond }
	return s.give([]work{{"reads, depth 8", underLoad, s.load(8, short)}, {"writes, depth 8", underLoad, s.load(8, short, writes)}}, plain, backedUp, moved)
}

// switchOvers moves sparse files of two sizes, while the guest writes to their last 16 MiB.
func (s *session) switchOvers() error {
	var trials []*trial
	for _, size := range []uint64{units.GiB, 256 * units.GiB} {
		b := s.imageSidecar(units.FormatSize(size), s.program(product))
		b.prepare = func() error { return errors.Join(os.WriteFile(b.file, nil, 0o600), os.Truncate(b.file, int64(size))) }
		load := s.load(1, writes, paced, oneTurn)
		load.Offset = size - 16*units.MiB
		trials = append(trials, &trial{name: b.name, backend: b, load: load})
	}
	return s.compare(pauseRow, whileMoving, trials...)
}

// whileMoving reports a move's pause, beside the time to write and flush one block of a file.
func whileMoving(s *session, b *backend, load bench.Options) (gauge, error) {
	g, err := underLoad(s, b, load)
	var move control.Job
	return gauge{
		turn: func(_, _ time.Duration) error {
			moved := make(chan error, 1)
			go func() {
				var err error
				move, err = s.move(b)
				moved <- err
			}()
			for len(moved) == 0 {
				if err := g.turn(0, 100*time.Millisecond); err != nil {
					return err
				}
			}
			return cmp.Or(<-moved, b.noteMove())
		},
		take: func() (values, error) {
			flush, err := timeFlush(b.socket + ".flush")
			return values{"pause_ms": 1000 * move.PauseSeconds, "flush_ms": 1000 * flush.Seconds()}, err
		},
		close: g.close,
	}, err
}

func timeFlush(path string) (time.Duration, error) {
	file, err := os.Create(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	began := time.Now()
	_, err = file.Write(make([]byte, 4*units.KiB))
	err = cmp.Or(err, file.Sync())
	return time.Since(began), err
}
