package main

import (
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
)

func TestVMCommandsRefuseWrongUsage(t *testing.T) {
	for line, want := range map[string]string{
		"config":                                                      "say what to print",
		"config xen vm1":                                              "qemu or libvirt",
		"config qemu":                                                 "name a disk",
		"config qemu vm1 vm1":                                         "named twice",
		"config qemu vm1 --dev vdb":                                   "does not apply",
		"config libvirt vm1 --memory 1G":                              "does not apply",
		"config qemu vm1 --disk-only --hugepages":                     "leaves the memory alone",
		"config qemu vm1 --memory 4096":                               "with a unit",
		"config qemu vm1 --queues 257":                                "allows 256",
		"config qemu vm1 --queue-size 100":                            "128, 256",
		"config qemu vm1 --qemu /absent/qemu":                         "takes a version",
		"config libvirt vm1 --dev sda":                                "such as vdb",
		"config qemu /" + strings.Repeat("x", 107):                    "allows 107",
		"attach vm1":                                                  "either --qmp or --domain",
		"attach vm1 --qmp /absent --domain d":                         "either --qmp or --domain",
		"attach vm1 vm2 --qmp /absent":                                "one disk at a time",
		"attach vm1 --qmp /absent --persistent":                       "go with --domain",
		"attach vm1 --domain d --bus b":                               "goes with --qmp",
		"detach --qmp /absent":                                        "name a disk",
		"detach vm1 --qmp /absent --timeout 0":                        "above zero",
		"config libvirt root --target null:1G":                        "with --into, or a name",
		"config libvirt root --name vm":                               "give that too",
		"config libvirt root --name v.m --target null:1G":             "cannot name a sidecar",
		"config libvirt a b --name vm --target null:1G":               "name one disk",
		"config libvirt /a.sock --name vm --target null:1G":           "cannot name a disk",
		"config libvirt root --name vm --set serial=a":                "has no target",
		"config qemu root --target null:1G":                           "does not apply",
		"attach a --qmp /absent --target null:1G":                     "go with --domain",
		"attach a --domain d --target null:1G --set serial":           "KEY=VALUE",
		"attach a --domain d --target null:1G --set LOCK_DIR=/a":      `cannot set "lock-dir"`,
		"config libvirt a --name vm --target null:1G --set iops=many": `"many"`,
		"config libvirt a --name vm --target storage":                 "storage",
		"hook vm1":                     "a domain and an operation",
		"doctor --socket-path /absent": "either --qmp or --domain",
	} {
		if err := run(t.Context(), strings.Fields(line)); !usage.Is(err) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want a usage error with %q", line, err, want)
		}
	}
}

func TestDiskNameIsReadAsTyped(t *testing.T) {
	if got, err := targetName(" /dev/VDB\r"); got != "vdb" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}
