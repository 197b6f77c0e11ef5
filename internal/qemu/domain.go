package qemu

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"time"

	"libvirt.org/go/libvirtxml"
)

// Domain is a VM that libvirt runs. It is reached through virsh, which knows the
// user's default connection and how to authenticate, and never through QEMU's
// monitor, which would taint it.
type Domain struct {
	// Dev names a new disk. If empty, the first free name is taken.
	Dev string
	// Persistent changes the domain's saved definition as well.
	Persistent bool

	uri, name, uuid string
}

// ErrUnfinished says that libvirt is still at work on an attach that has run out of time.
var ErrUnfinished = errors.New("it may yet attach the disk, so run detach once the VM responds")

// FindDomain looks a domain up by name, id or UUID. An empty uri is virsh's default.
func FindDomain(ctx context.Context, uri, name string) (*Domain, error) {
	d := &Domain{uri: uri, name: name}
	err := checkLocal(uri)
	if err != nil {
		return nil, err
	}
	if d.uri, err = d.virsh(ctx, "", "uri"); err != nil {
		return nil, err
	}
	if err := checkLocal(d.uri); err != nil {
		return nil, err
	}
	text, err := d.virsh(ctx, "", "dumpxml", "--domain="+name)
	if err != nil && strings.Contains(err.Error(), "failed to get domain") {
		return nil, fmt.Errorf("%s has no domain %q; see 'virsh list --all', or name another connection with --connect", d.uri, name)
	} else if err != nil {
		return nil, err
	}
	domain, err := parseDomain(text)
	if err != nil {
		return nil, err
	}
	d.name, d.uuid = domain.Name, domain.UUID
	return d, nil
}

// Name returns the domain's name.
func (d *Domain) Name() string { return d.name }

// IsSaved tells a persistent domain from a transient one.
func (d *Domain) IsSaved(ctx context.Context) (bool, error) {
	uuids, err := d.virsh(ctx, "", "list", "--all", "--persistent", "--uuid")
	return strings.Contains(uuids, d.uuid), err
}

// Has reports whether the domain runs with a disk on a socket.
func (d *Domain) Has(ctx context.Context, socket string) (bool, error) {
	return d.holds(ctx, Attached{Socket: socket})
}

func checkLocal(uri string) error {
	if parsed, err := url.Parse(uri); err == nil && parsed.Host != "" {
		return fmt.Errorf("%s is another host, and a disk's socket is local; run this command there", uri)
	}
	return nil
}

// virsh runs one command with input on its standard input.
func (d *Domain) virsh(ctx context.Context, input string, args ...string) (string, error) {
	options := []string{"--quiet"}
	if d.uri != "" {
		options = append(options, "--connect="+d.uri)
	}
	cmd := exec.CommandContext(ctx, "virsh", append(options, args...)...)
	// Some of its messages are matched here.
	cmd.Env = append(os.Environ(), "LC_ALL=C.UTF-8", "LANGUAGE=")
	cmd.Stdin = strings.NewReader(input)
	// A session daemon that virsh started may keep the pipes open.
	cmd.WaitDelay = 5 * time.Second
	out, err := cmd.Output()
	var exit *exec.ExitError
	switch {
	case err == nil || errors.Is(err, exec.ErrWaitDelay):
		return strings.TrimSpace(string(out)), nil
	case ctx.Err() != nil:
		return "", fmt.Errorf("libvirt did not answer %s in time", args[0])
	case errors.Is(err, exec.ErrNotFound):
		return "", errors.New("virsh is not installed; install libvirt-clients")
	case errors.As(err, &exit) && len(exit.Stderr) > 0:
		text := strings.TrimPrefix(strings.TrimSpace(string(exit.Stderr)), "error: ")
		text = strings.TrimPrefix(text, "Failed to attach device from /dev/stdin\nerror: ")
		return "", refusal{errors.New("libvirt: " + strings.ReplaceAll(text, "\nerror: ", ": "))}
	}
	return "", fmt.Errorf("virsh %s: %w", args[0], err)
}

// definition returns the running domain, or with --inactive the saved one.
func (d *Domain) definition(ctx context.Context, flags ...string) (*libvirtxml.Domain, error) {
	text, err := d.virsh(ctx, "", append([]string{"dumpxml", "--domain=" + d.uuid}, flags...)...)
	if err != nil {
		return nil, err
	}
	return parseDomain(text)
}

// change runs attach-device or detach-device.
func (d *Domain) change(ctx context.Context, command string, disk *libvirtxml.DomainDisk, flags ...string) error {
	text, err := disk.Marshal()
	if err == nil {
		_, err = d.virsh(ctx, text, append([]string{command, "--domain=" + d.uuid, "--file=/dev/stdin"}, flags...)...)
	}
	return err
}

func (d *Domain) plug(ctx context.Context, disk Disk) (string, error) {
	if err := disk.CheckForLibvirt(); err != nil {
		return "", err
	}
	live, err := d.definition(ctx)
	if err != nil {
		return "", err
	}
	saved, err := d.definition(ctx, "--inactive")
	if err != nil {
		return "", err
	}
	dev, flags := d.Dev, []string{"--live"}
	taken := targetsOf(live, saved)
	if have, ok := (Facts{Disks: disksIn(saved)}).Disk(disk.Socket); ok {
		// It was detached from the running domain only.
		if dev == "" || dev == have.Name {
			dev, taken = have.Name, targetsOf(live)
		}
	} else if d.Persistent {
		flags = append(flags, "--config")
	}
	if dev, err = taken.take(dev); err != nil {
		return "", err
	}
	added := Attached{Name: dev, Socket: disk.Socket}
	if err = d.tryConnecting(ctx, disk, dev); err == nil {
		err = d.change(ctx, "attach-device", disk.element(dev), flags...)
	}
	if err == nil {
		return dev, nil
	}
	if errors.As(err, new(refusal)) {
		// libvirt has undone its own steps.
		return "", explainPlug(err)
	}
	// libvirt carries on without its client. This call waits its turn behind that.
	waiting, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoLimit)
	defer cancel()
	if _, stuck := d.virsh(waiting, "", "dommemstat", "--domain="+d.uuid); stuck != nil {
		return "", fmt.Errorf("%w; %w", err, ErrUnfinished)
	}
	ours := *d
	ours.Persistent = len(flags) > 1
	return "", undo(ctx, &ours, added, err)
}

// tryConnecting has QEMU connect to the socket and go no further. A disk that
// reconnects would stop the VM for good if a security policy kept QEMU out, and
// only QEMU can find that out. So this disk does not reconnect, and has a queue
// size that QEMU refuses once it has connected; the guest never sees it.
func (d *Domain) tryConnecting(ctx context.Context, disk Disk, dev string) error {
	disk.QueueSize = 1 << 15
	trial := disk.element(dev)
	trial.Source.VHostUser.UNIX.Reconnect = nil
	err := d.change(ctx, "attach-device", trial, "--live")
	switch {
	case err == nil:
		return errors.New("QEMU accepted a disk that was meant only to test the socket")
	case errors.As(err, new(refusal)) && strings.Contains(err.Error(), "queue size"):
		awaitFree(ctx, disk.Socket)
		return nil
	}
	return err
}

func explainPlug(err error) error {
	if strings.Contains(err.Error(), "No more available PCI slots") {
		return fmt.Errorf("%w; add <controller type='pci' model='pcie-root-port'/> to the domain for each disk to come, and restart it", err)
	}
	return explainConnect(err)
}

func (d *Domain) release(ctx context.Context, disk Attached) error {
	return d.change(ctx, "detach-device", Disk{Socket: disk.Socket}.element(disk.Name), "--live")
}

func (d *Domain) holds(ctx context.Context, disk Attached) (bool, error) {
	live, err := d.definition(ctx)
	if err != nil {
		return false, err
	}
	_, held := Facts{Disks: disksIn(live)}.Disk(disk.Socket)
	return held && running(live), nil
}

// forget takes the disk out of the saved definition, if that was asked for.
func (d *Domain) forget(ctx context.Context, socket string) (bool, error) {
	if !d.Persistent {
		return false, nil
	}
	saved, err := d.definition(ctx, "--inactive")
	if err != nil {
		return false, err
	}
	disk, ok := Facts{Disks: disksIn(saved)}.Disk(socket)
	if !ok {
		return false, nil
	}
	return true, d.change(ctx, "detach-device", Disk{Socket: disk.Socket}.element(disk.Name), "--config")
}
