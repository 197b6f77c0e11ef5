package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
)

type discoverFlags struct {
	targets []string
	byID    bool
	json    bool
	host    hostFlags
	rdma    rdmaFlags
}

func discoverCommand() command {
	return command{
		name:     "discover",
		synopsis: "nvme+rdma://HOST[:PORT] | nvme+tcp://HOST[:PORT]",
		summary:  "List a target's subsystems or volumes as URLs",
		examples: []string{program + " discover --by-id nvme+rdma://192.0.2.1"},
		setup: func(fs *pflag.FlagSet) action {
			f := new(discoverFlags)
			fs.StringArrayVar(&f.targets, "target", nil, "`URL` of a discovery controller, in place of the argument")
			fs.BoolVar(&f.byID, "by-id", false, "print a URL for each namespace, which names it by its identifier")
			fs.BoolVar(&f.json, "json", false, "print JSON")
			manual.Group(fs, "Connecting", f.host.register)
			manual.Group(fs, "RDMA", f.rdma.register)
			return f.run
		},
	}
}

func (f *discoverFlags) run(ctx context.Context, args []string) error {
	var addresses []nvmeof.URL
	for _, text := range append(f.targets, args...) {
		u, err := nvmeof.ParseAddress(text)
		if err != nil {
			return usage.Wrap(err)
		} else if u.Transport == nvmeof.Null {
			return usage.Errorf("a null disk has nothing to discover; name a target, as in nvme+rdma://192.0.2.1")
		}
		addresses = append(addresses, u)
	}
	if len(addresses) == 0 {
		return usage.Errorf("name the target to ask, as in: %s discover nvme+rdma://192.0.2.1", program)
	}
	opts, err := f.host.options(commandLogger())
	if err != nil {
		return err
	}
	transports, client, err := f.host.transports(&f.rdma, zap.NewNop())
	if err != nil {
		return err
	}
	defer client.Close()
	found, err := transports.Discover(ctx, addresses, opts)
	var entries []discoveredEntry
	if f.byID {
		volumes, listErr := transports.Volumes(ctx, found, opts)
		entries, err = volumeEntries(volumes), errors.Join(err, listErr)
	} else {
		for _, u := range found {
			entries = append(entries, newDiscoveredEntry(u))
		}
	}
	if err != nil {
		err = errors.New(control.Printable(strings.ReplaceAll(err.Error(), "\n", "; ")))
	}
	switch {
	case len(entries) == 0 && err != nil:
		return err
	case len(found) == 0:
		fmt.Fprintf(os.Stderr, "%s: the target lists no subsystem for this host; check its ports and allowed hosts\n", program)
	case len(entries) == 0:
		fmt.Fprintf(os.Stderr, "%s: the target's subsystems have no namespace for this host; add one, or enable it\n", program)
	case err != nil:
		fmt.Fprintf(os.Stderr, "%s: the list may be incomplete: %v\n", program, err)
	}
	if f.json {
		return printJSON(os.Stdout, append([]discoveredEntry{}, entries...))
	}
	for _, e := range entries {
		fmt.Println(e.URL)
	}
	return nil
}

// discoveredEntry is one way to a subsystem or, with --by-id, to a namespace.
type discoveredEntry struct {
	URL       string `json:"url"`
	Transport string `json:"transport"`
	Address   string `json:"address"`
	Subsystem string `json:"subsystem"`

	Volume      string `json:"volume,omitempty"`
	NamespaceID uint32 `json:"namespace_id,omitempty"`
	Size        uint64 `json:"size,omitempty"`
	BlockSize   uint32 `json:"block_size,omitempty"`
}

func newDiscoveredEntry(u nvmeof.URL) discoveredEntry {
	return discoveredEntry{URL: u.String(), Transport: u.Transport, Address: u.Address(), Subsystem: u.Subsystem}
}

func volumeEntries(volumes []nvmeof.Volume) (entries []discoveredEntry) {
	for _, v := range volumes {
		if v.ID == "" {
			fmt.Fprintf(os.Stderr, "%s: %v has no identifier, so it is named by its number; give it a UUID on the target\n", program, v.URL)
		}
		e := newDiscoveredEntry(v.URL)
		e.Volume, e.NamespaceID, e.Size, e.BlockSize = string(v.ID), v.NamespaceID, v.Size, v.BlockSize
		entries = append(entries, e)
	}
	return entries
}
