package main

import (
	"errors"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// rdmaFlags are the options of the RDMA transport. NVMe/TCP shares copy and source.
type rdmaFlags struct {
	opts                     rdmaclient.Options
	modes                    modeList
	protect, copy, placement string
	source, gid, subnet      string
	port                     uint8
}

func (f *rdmaFlags) register(fs *pflag.FlagSet) {
	manual.Group(fs, "Guest memory", f.registerMemory)
	manual.Group(fs, "RDMA device", f.registerDevice)
}

func (f *rdmaFlags) registerMemory(fs *pflag.FlagSet) {
	o := &f.opts
	fs.Var(&f.modes, "reg-modes", "`LIST` of ways to register guest memory, best first: direct, odp, implicit-odp, locked, cache, bounce")
	choiceVar(fs, &f.protect, "protect", "give the target a key per request (window) or lasting keys (region)", "auto", "window", "region")
	choiceVar(fs, &f.copy, "copy", "when to copy data that could move in place", "auto", "avoid", "always")
	fs.Var((*units.Size)(&o.PinBudget), "pin-budget", "pin at most `SIZE` of guest memory, instead of what the locked-memory limit leaves")
	fs.BoolVar(&o.NeverDiscarded, "assume-no-discard", false, "skip the check for replaced pages; corrupts data if the VM has a balloon or virtio-mem")
	fs.BoolVar(&o.NoListKeys, "no-list-keys", false, "do not put scattered pages under one key on mlx5; split or copy them instead")
	fs.BoolVar(&o.ODPPrefetch, "odp-prefetch", false, "have the device map resident memory ahead of use")
	fs.Var((*units.Size)(&o.ODPMaxSize), "odp-max-size", "use odp for at most `SIZE` of guest memory")
	choiceVar(fs, &f.placement, "odp-numa", "NUMA policy for guest memory in the odp modes", "inherit", "device", "interleave")
}

func (f *rdmaFlags) registerDevice(fs *pflag.FlagSet) {
	o := &f.opts
	o.ResolveTimeout = rdmaclient.DefaultResolveTimeout
	fs.StringVar(&f.source, "host-traddr", "", "connect from this local `ADDRESS`")
	fs.StringVar(&o.Device, "rdma-device", "", "connect only through the device `NAME`, such as mlx5_0")
	fs.Uint8Var(&f.port, "rdma-port", 0, "connect only through port `N` of a device")
	fs.StringVar(&f.gid, "rdma-gid", "", "connect only from this `GID`, or the one at this index")
	fs.StringVar(&f.subnet, "rdma-subnet-prefix", "", "connect only through ports on the InfiniBand subnet `PREFIX`, such as 0xfe80000000000000")
	fs.Uint8Var(&o.TrafficClass, "tos", 0, "RDMA traffic `CLASS`, from 0 to 255: four times the DSCP, plus the ECN bits")
	fs.Var((*units.Duration)(&o.ACKTimeout), "rdma-ack-timeout", "send a packet again after `TIME`, rounded up to 4.096 µs times a power of two")
	fs.Var((*units.Duration)(&o.ResolveTimeout), "resolve-timeout", "`TIME` limit for each of three tries at resolving the target's address, and again for the route")
}

func (f *rdmaFlags) options(log *zap.Logger) (o rdmaclient.Options, err error) {
	o = f.opts
	o.Logger, o.Modes, o.Port, o.Device = log, f.modes, int(f.port), strings.TrimSpace(o.Device)
	o.Protect, o.Copy = rdmaclient.Protection(f.protect), rdmaclient.CopyPolicy(f.copy)
	o.ODPPlacement = rdmaclient.Placement(f.placement)
	if o.ResolveTimeout < time.Millisecond {
		return o, usage.Errorf("--resolve-timeout is too short: give at least 1ms")
	}
	if f.source = strings.Trim(f.source, "[] \t"); f.source != "" {
		if o.Source, err = netip.ParseAddr(f.source); err != nil {
			return o, usage.Errorf("--host-traddr %q is not an IP address: give one that 'ip address' shows", f.source)
		}
		o.Source = o.Source.Unmap()
	}
	if gid := strings.TrimSpace(f.gid); gid != "" {
		if index, err := strconv.Atoi(gid); err == nil {
			o.GIDIndex = &index
		} else if o.GID, err = netip.ParseAddr(gid); err != nil {
			return o, usage.Errorf("--rdma-gid %q is neither a GID nor an index: give one that '%s doctor' shows", gid, program)
		}
	}
	if subnet := strings.TrimSpace(f.subnet); subnet != "" {
		if o.SubnetPrefix, err = parseSubnetPrefix(subnet); err != nil || o.SubnetPrefix.Addr().Is4() {
			return o, usage.Errorf("--rdma-subnet-prefix %q is not a prefix: write one like 0xfe80000000000000 or fe80::/64", subnet)
		}
	}
	if err := o.Validate(); err != nil {
		return o, usage.Wrap(err)
	}
	return o, nil
}

// parseSubnetPrefix reads the upper half of a GID, as OpenSM or sysfs writes it,
// or as an IPv6 prefix.
func parseSubnetPrefix(text string) (netip.Prefix, error) {
	digits := strings.TrimPrefix(strings.ToLower(text), "0x")
	switch {
	case len(digits) == 16 && !strings.Contains(digits, ":"):
		text = digits[:4] + ":" + digits[4:8] + ":" + digits[8:12] + ":" + digits[12:] + "::/64"
	case strings.Count(text, ":") == 3 && !strings.Contains(text, "::"):
		text += "::/64"
	case !strings.Contains(text, "/"):
		text += "/64"
	}
	return netip.ParsePrefix(text)
}

// modeList is empty unless the operator names modes, which has a meaning of its own.
type modeList []rdmaclient.Mode

func (l *modeList) Set(text string) error {
	var modes modeList
	for word := range strings.FieldsSeq(strings.NewReplacer(",", " ", "_", "-").Replace(strings.ToLower(text))) {
		modes = append(modes, rdmaclient.Mode(word))
	}
	if len(modes) == 0 {
		return errors.New("name at least one mode, such as direct,bounce")
	}
	*l = modes
	return rdmaclient.Options{Modes: modes}.Validate()
}

func (l *modeList) String() string {
	modes := *l
	if len(modes) == 0 {
		modes = rdmaclient.DefaultModes()
	}
	words := make([]string, len(modes))
	for i, m := range modes {
		words[i] = string(m)
	}
	return strings.Join(words, ",")
}

func (*modeList) Type() string { return "list" }
