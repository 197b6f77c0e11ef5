package main

import (
	"strings"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// volumeFlags say how a volume's data is protected.
type volumeFlags struct {
	singleWriter string
	lockDir      string
	fua          string
}

var (
	singleWriterModes = map[string]nvme.SingleWriter{"auto": nvme.SingleWriterAuto, "require": nvme.SingleWriterRequire, "off": nvme.SingleWriterOff}
	fuaModes          = map[string]nvme.FUA{"auto": nvme.FUAAuto, "trust": nvme.FUATrust, "flush": nvme.FUAFlush}
)

func (f *volumeFlags) register(fs *pflag.FlagSet) {
	f.registerSingleWriter(fs, "`MODE` of keeping other writers out: auto, require (the target must have reservations) or off (for cluster file systems)")
	f.registerLockDir(fs)
	choiceVar(fs, &f.fua, "fua", "`MODE` of making writes durable: trust the target's FUA, flush before acknowledging, "+
		"or auto, which trusts only targets known to honour FUA", "auto", "trust", "flush")
}

func (f *volumeFlags) registerSingleWriter(fs *pflag.FlagSet, help string) {
	choiceVar(fs, &f.singleWriter, "single-writer", help, "auto", "require", "off")
}

func (f *volumeFlags) registerLockDir(fs *pflag.FlagSet) {
	fs.StringVar(&f.lockDir, "lock-dir", nvme.DefaultLockDir, "`DIR` of this host's volume locks")
}

// apply leaves the default for a flag that the command lacks.
func (f *volumeFlags) apply(o *nvme.Options) {
	o.SingleWriter, o.LockDir, o.FUA = singleWriterModes[f.singleWriter], strings.TrimSpace(f.lockDir), fuaModes[f.fua]
}
