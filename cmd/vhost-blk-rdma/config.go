package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

const (
	// minMemory catches "--memory 4096", which QEMU would read as mebibytes.
	minMemory = 16 * units.MiB
	// maxDomainXML is libvirt's own limit on a definition.
	maxDomainXML = 10 * units.MiB

	inDomain  = "<!-- In <domain>: -->\n"
	inDevices = "<!-- In <devices>: -->\n"
)

// configFlags shapes what config prints.
type configFlags struct {
	disk vmDiskFlags

	boot, diskOnly, hugePages bool

	memory  units.Size
	version string
	json    bool

	dev, into string

	hooked  hookDiskFlags
	sidecar string
}

func configCommand() command {
	return command{
		name:     "config",
		synopsis: "qemu|libvirt DISK...",
		summary:  "Print QEMU arguments or libvirt XML for disks",
		examples: []string{
			"qemu-system-x86_64 $(vhost-blk-rdma config qemu vm1 --memory 8G)",
			"vhost-blk-rdma config libvirt /tmp/disk.sock --dev vdb",
			"vhost-blk-rdma config libvirt vm1 --into guest.xml > new.xml",
			"vhost-blk-rdma config libvirt root --target URL --into vm1.xml > new.xml",
		},
		words: []string{"qemu", "libvirt"},
		setup: func(fs *pflag.FlagSet) action {
			f := configFlags{memory: 4 * units.GiB}
			f.disk.register(fs)
			f.disk.registerQueues(fs)
			fs.BoolVar(&f.boot, "boot", false, "boot from the first disk")
			fs.BoolVar(&f.diskOnly, "disk-only", false, "leave out the shared memory")
			fs.BoolVar(&f.hugePages, "hugepages", false, "put the VM's memory on huge pages")
			fs.Var(&f.memory, "memory", "qemu: `SIZE` of the VM's memory")
			fs.StringVar(&f.version, "qemu", "", "qemu: `VERSION` or program to write for, if not the installed one")
			fs.BoolVar(&f.json, "json", false, "qemu: print a JSON array")
			fs.StringVar(&f.dev, "dev", "", "libvirt: `NAME` of the first disk, such as vdb")
			fs.StringVar(&f.into, "into", "", "libvirt: print the domain in `FILE` (- is stdin) with the disks added")
			f.hooked.register(fs)
			fs.StringVar(&f.sidecar, "name", "", "libvirt: `NAME` of that sidecar, if not the domain's")
			return func(ctx context.Context, args []string) error {
				text, err := f.render(ctx, fs, args)
				if err == nil {
					_, err = io.WriteString(os.Stdout, text)
				}
				return err
			}
		},
	}
}

func (f *configFlags) render(ctx context.Context, fs *pflag.FlagSet, args []string) (string, error) {
	if len(args) == 0 {
		return "", usage.Errorf("say what to print: config qemu DISK, or config libvirt DISK")
	}
	kind := strings.ToLower(strings.TrimSpace(args[0]))
	foreign, known := map[string][]string{"qemu": {"dev", "into", "target", "set", "name"}, "libvirt": {"memory", "qemu", "json"}}[kind]
	if !known {
		return "", usage.Errorf("config prints for qemu or libvirt, not for %q", args[0])
	}
	if i := slices.IndexFunc(foreign, fs.Changed); i >= 0 {
		return "", usage.Errorf("--%s does not apply to config %s", foreign[i], kind)
	}
	for _, name := range []string{"memory", "hugepages", "into"} {
		if f.diskOnly && fs.Changed(name) {
			return "", usage.Errorf("--disk-only leaves the memory alone, so it does not go with --%s", name)
		}
	}
	if f.hooked.given() {
		return f.hookXML(args[1:])
	} else if fs.Changed("name") {
		return "", usage.Errorf("--name names the sidecar that serves --target; give that too")
	}
	disks, err := f.disk.disks(args[1:])
	if err != nil {
		return "", err
	}
	disks[0].Boot = f.boot
	if kind == "qemu" {
		return f.arguments(ctx, disks)
	}
	return f.xml(disks)
}

func (f *configFlags) arguments(ctx context.Context, disks []qemu.Disk) (string, error) {
	if f.memory < minMemory || f.memory%units.MiB != 0 {
		return "", usage.Errorf("--memory takes whole mebibytes from 16M up, with a unit as in 4G, not %d bytes", uint64(f.memory))
	}
	version, err := f.qemuVersion(ctx)
	if err != nil {
		return "", err
	}
	var options []qemu.Option
	if !f.diskOnly {
		options = qemu.MemoryOptions(uint64(f.memory)/units.MiB, f.hugePages)
	}
	for _, disk := range disks {
		options = append(options, disk.Options(version)...)
	}
	var words, quoted []string
	for _, o := range options {
		words = append(words, o.Name, o.Value)
		quoted = append(quoted, o.Name+" "+qemu.ShellQuote(o.Value))
	}
	switch {
	case f.json:
		text, err := json.Marshal(words)
		return string(text) + "\n", err
	case term.IsTerminal(int(os.Stdout.Fd())):
		return strings.Join(quoted, " \\\n") + "\n", nil
	}
	// One line serves both $(...) and eval.
	return strings.Join(quoted, " ") + "\n", nil
}

func (f *configFlags) qemuVersion(ctx context.Context) (qemu.Version, error) {
	if version, err := qemu.ParseVersion(f.version); err == nil {
		return version, nil
	}
	if f.version != "" {
		version, err := qemu.ProgramVersion(ctx, f.version)
		if err != nil {
			return version, usage.Errorf("--qemu takes a version such as 9.2 or a QEMU program: %v", err)
		}
		return version, nil
	}
	installed, ok := qemu.FindProgram()
	if !ok {
		return qemu.Version{}, fmt.Errorf("QEMU is not installed here; name its version with --qemu, as in --qemu 9.2")
	}
	return qemu.ProgramVersion(ctx, installed)
}

func (f *configFlags) xml(disks []qemu.Disk) (string, error) {
	dev, err := targetName(f.dev)
	if err != nil {
		return "", err
	}
	if f.into != "" {
		domain, err := readDomain(f.into)
		if err != nil {
			return "", err
		}
		return qemu.AddToDomain(domain, disks, dev, f.hugePages)
	}
	for _, disk := range disks {
		if err := disk.CheckForLibvirt(); err != nil {
			fmt.Fprintf(os.Stderr, "%s: warning: %v\n", program, err)
		}
	}
	elements, err := qemu.DisksXML(disks, dev)
	if err != nil || f.diskOnly {
		return elements, err
	}
	memory, err := qemu.MemoryXML(f.hugePages)
	return inDomain + memory + "\n" + inDevices + elements, err
}

// hookXML is xml for a disk that libvirt's hook serves.
func (f *configFlags) hookXML(args []string) (string, error) {
	disk, device, err := f.hooked.disk(args, &f.disk)
	if err != nil {
		return "", err
	}
	device.Boot = f.boot
	if f.sidecar = strings.TrimSpace(f.sidecar); f.sidecar == "" && f.into == "" {
		return "", usage.Errorf("give the domain's XML with --into, or a name for its sidecar with --name")
	} else if err := qemu.CheckSidecarName(f.sidecar); err != nil && f.sidecar != "" {
		return "", usage.Errorf("--name: %v", err)
	}
	if f.into == "" {
		sidecar := qemu.Sidecar{Name: f.sidecar}.With(disk)
		metadata, err := qemu.MetadataXML(sidecar)
		if err != nil {
			return "", err
		}
		device.Socket = sidecar.Socket(disk.Name)
		rest, err := f.xml([]qemu.Disk{device})
		if f.diskOnly {
			rest = inDevices + rest
		}
		return inDomain + metadata + "\n" + strings.TrimPrefix(rest, inDomain), err
	}
	dev, err := targetName(f.dev)
	if err != nil {
		return "", err
	}
	domain, err := readDomain(f.into)
	if err == nil {
		domain, device.Socket, err = qemu.AddToMetadata(domain, f.sidecar, disk)
	}
	if err != nil {
		return "", err
	}
	return qemu.AddToDomain(domain, []qemu.Disk{device}, dev, f.hugePages)
}

func readDomain(name string) (string, error) {
	file := os.Stdin
	if name != "-" {
		var err error
		if file, err = os.Open(name); err != nil {
			return "", fmt.Errorf("%w; --into takes a file of what 'virsh dumpxml --inactive' prints", err)
		}
		defer file.Close()
	}
	text, err := io.ReadAll(io.LimitReader(file, maxDomainXML+1))
	if len(text) > maxDomainXML {
		return "", fmt.Errorf("%s is over %s, too much for a domain's XML", name, units.FormatSize(maxDomainXML))
	}
	return strings.TrimPrefix(string(text), "\ufeff"), err
}
