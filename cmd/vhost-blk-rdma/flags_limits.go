package main

import (
	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/throttle"
)

// limitFlags has a flag for each kind of limit.
type limitFlags struct{ limits throttle.Limits }

func (f *limitFlags) register(fs *pflag.FlagSet) {
	usages := [throttle.Kinds]string{
		throttle.IOPS:           "most requests per second; a `LIMIT` is RATE[,burst=RATE[,for=TIME]] or off",
		throttle.ReadIOPS:       "`LIMIT` on reads per second",
		throttle.WriteIOPS:      "`LIMIT` on writes, discards and zeroings per second",
		throttle.Bandwidth:      "`LIMIT` on bytes per second, such as 200M",
		throttle.ReadBandwidth:  "`LIMIT` on bytes read per second",
		throttle.WriteBandwidth: "`LIMIT` on bytes written per second",
	}
	for kind := range throttle.Kinds {
		fs.Var(limitFlag{kind, &f.limits[kind]}, kind.String(), usages[kind])
	}
}

type limitFlag struct {
	kind  throttle.Kind
	limit *throttle.Limit
}

func (f limitFlag) Set(text string) (err error) {
	*f.limit, err = f.kind.Parse(text)
	return err
}

func (f limitFlag) String() string {
	if f.limit.Rate == 0 {
		return ""
	}
	return f.kind.Format(*f.limit)
}

func (limitFlag) Type() string { return "limit" }
