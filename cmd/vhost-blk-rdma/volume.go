package main

import (
	"context"
	"errors"
	"os"
	"strings"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

type volumeCommandFlags struct {
	targets []string
	json    bool
	volume  volumeFlags
	host    hostFlags
	rdma    rdmaFlags
}

func volumeCommand() command {
	return command{
		name:     "volume",
		synopsis: "status|take|release --target URL",
		summary:  "Show or settle who may write a volume",
		details: "It needs no sidecar; give it the host NQN and keys that the sidecar uses. status changes nothing. " +
			"take evicts whoever holds the volume's reservation, even a running VM or another program, and reserves it for this host. " +
			"release removes what dead sidecars and take have left, and refuses a live sidecar's or another program's reservation; it may need 16 seconds to tell.",
		examples:   []string{program + " volume status --target nvme+rdma://192.0.2.1/" + exampleVolume},
		suggestFor: []string{"take", "release"},
		words:      []string{"status", "take", "release"},
		setup: func(fs *pflag.FlagSet) action {
			f := new(volumeCommandFlags)
			fs.StringArrayVar(&f.targets, "target", nil, "`URL` of the volume, in place of an argument; repeat it for more paths to try")
			f.volume.registerLockDir(fs)
			fs.BoolVar(&f.json, "json", false, "print JSON")
			manual.Group(fs, "Connecting", f.host.register)
			manual.Group(fs, "RDMA", f.rdma.register)
			return f.run
		},
	}
}

func (f *volumeCommandFlags) run(ctx context.Context, args []string) error {
	verb, urls, err := f.parse(args)
	if err != nil {
		return err
	}
	opts, err := f.host.options(commandLogger())
	if err != nil {
		return err
	}
	f.volume.apply(&opts)
	if err := nvmeof.OneDisk(urls, &opts); err != nil {
		return usage.Wrap(err)
	}
	transports, client, err := f.host.transports(&f.rdma, zap.NewNop())
	if err != nil {
		return err
	}
	defer client.Close()

	// A path is chosen by looking, so that a refusal to change the volume is final.
	path, before, err := transports.Inspect(ctx, urls, opts)
	after := before
	switch {
	case err != nil:
	case verb == "take":
		after, err = nvme.TakeVolume(ctx, transports.Dialer(path), opts)
	case verb == "release":
		after, err = nvme.ReleaseVolume(ctx, transports.Dialer(path), opts)
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return errors.New("interrupted")
	case err != nil:
		return errors.New(control.Printable(strings.ReplaceAll(err.Error(), "\n", "; ")))
	case f.json:
		return printJSON(os.Stdout, newVolumeReport(path, after))
	}
	describeVolume(os.Stdout, verb, path, before, after)
	return nil
}

func (f *volumeCommandFlags) parse(args []string) (verb string, urls []nvmeof.URL, err error) {
	if len(args) > 0 {
		verb = strings.ToLower(strings.TrimSpace(args[0]))
	}
	if verb != "status" && verb != "take" && verb != "release" {
		return "", nil, usage.Errorf("say what to do: status, take or release, as in: %s volume status --target URL", program)
	}
	for _, text := range append(f.targets, args[1:]...) {
		if text = strings.TrimSpace(text); !strings.Contains(text, "://") {
			return "", nil, usage.Errorf("%q is not the URL of a volume on a target; give the nvme+rdma or nvme+tcp URL that the disk is served from", text)
		}
		u, err := nvmeof.Parse(text)
		if err != nil {
			return "", nil, usage.Wrap(err)
		} else if u.Transport == nvmeof.Null {
			return "", nil, usage.Errorf("a null disk has no volume; give an nvme+rdma or nvme+tcp URL")
		}
		urls = append(urls, u)
	}
	if len(urls) == 0 {
		return "", nil, usage.Errorf("name the volume with --target URL; %s discover --by-id lists a target's", program)
	}
	return verb, urls, nil
}
