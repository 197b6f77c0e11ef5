package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/wire"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
)

var errNoLoad = errors.New("no load is running")

type agent struct {
	loads sync.Map // a *workload.Load for each disk's path
}

// serve answers requests concurrently, so that one that waits for the disk
// holds up no other. A serial port needs no driver, and migrates with the VM.
func serve(path string) error {
	port, err := os.OpenFile(path, os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	raw := unix.Termios{Cflag: unix.B115200 | unix.CS8 | unix.CREAD | unix.CLOCAL}
	raw.Cc[unix.VMIN] = 1
	if err := unix.IoctlSetTermios(int(port.Fd()), unix.TCSETS, &raw); err != nil {
		return fmt.Errorf("set up %s: %w", path, err)
	}
	var a agent
	var writing sync.Mutex
	send := func(reply wire.Reply) {
		line, _ := json.Marshal(reply)
		writing.Lock()
		defer writing.Unlock()
		if _, err := fmt.Fprintf(port, "\n%s\n", line); err != nil {
			log.Print(err)
		}
	}
	log.Print("ready")
	send(wire.Reply{}) // Prompts the rig to ping.
	for lines := bufio.NewReader(port); ; {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return err
		}
		var request wire.Request
		if json.Unmarshal(line, &request) != nil {
			continue
		}
		go func() {
			reply := wire.Reply{ReplyTo: request.ID}
			if err := a.do(request, &reply); err != nil {
				reply.Error = err.Error()
			}
			send(reply)
		}()
	}
}

func (a *agent) do(r wire.Request, reply *wire.Reply) (err error) {
	switch r.Op {
	case wire.Ping:
		id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
		reply.Output = string(bytes.TrimSpace(id))
		return err
	case wire.Shell:
		reply.Output, err = shell(r.Script)
		return err
	case wire.Rescan:
		return os.WriteFile("/sys/bus/pci/rescan", []byte("1"), 0)
	case wire.WaitDisk:
		waitDisk(r.Options.Path())
		return nil
	case wire.WritePattern:
		return workload.WritePattern(r.Options)
	case wire.VerifyPattern:
		return workload.VerifyPattern(r.Options)
	case wire.FileSystem:
		return workload.FileSystem(r.Options, func(string) {})
	case wire.StartLoad:
		if _, running := a.loads.Load(r.Options.Path()); running {
			return errors.New("a load is running already")
		}
		load, err := workload.Start(r.Options)
		if err == nil {
			a.loads.Store(r.Options.Path(), load)
		}
		return err
	case wire.StartReader:
		return workload.StartReader(r.Options)
	case wire.Progress:
		err = errNoLoad
		for _, load := range a.loads.Range {
			if err = load.(*workload.Load).Progress(r.Count); err != nil {
				break
			}
		}
		return err
	case wire.StopLoad:
		for path, load := range a.loads.Range {
			if r.Options.Disk == "" || path == r.Options.Path() {
				a.loads.Delete(path)
				reply.Report, err = load.(*workload.Load).Stop()
				return err
			}
		}
		return errNoLoad
	}
	return fmt.Errorf("unknown operation %q", r.Op)
}

func shell(script string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.Command("/bin/sh", "-ec", script)
	cmd.Stderr = &stderr
	cmd.WaitDelay = time.Second // A background job may keep the pipes open.
	out, err := cmd.Output()
	if err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return string(out), fmt.Errorf("%w: %s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), nil
}

func waitDisk(path string) {
	for ; ; time.Sleep(50 * time.Millisecond) {
		if f, err := os.Open(path); err == nil {
			f.Close()
			return
		}
	}
}
