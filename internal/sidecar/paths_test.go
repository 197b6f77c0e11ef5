package sidecar

import (
	"fmt"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

func TestPathChangesAreCheckedFirst(t *testing.T) {
	disk := nvme.Status{Subsystem: "nqn.a", NamespaceID: 1, Volume: "eui.000000000000000a", Paths: []nvme.PathStatus{
		{Transport: "rdma", Address: "a:4420", State: nvme.StateLive, ANA: "optimized", Active: true},
		{Transport: "tcp", Address: "a:4420", State: nvme.StateLive, ANA: "inaccessible"},
		{Transport: "tcp", Address: "b:4420", State: nvme.StateLive, ANA: "non-optimized"},
		{Transport: "tcp", Address: "c:4420", State: nvme.StateFailed},
	}}
	list := func(text string) []string { return strings.FieldsFunc(text, func(r rune) bool { return r == ',' }) }
	for _, c := range []struct{ add, remove, want string }{
		{"nvme+tcp://d/nqn.a/1,nvme+tcp://c", "", "+d:4420 +c:4420 "},
		{"", "B,tcp a:4420", "-tcp b:4420 -tcp a:4420 "},
		{"", "nvme+rdma://a/nqn.a", "-rdma a:4420 "},
		{"", "a", "two paths lead to a"},
		{"", "b,b", "b is not a path"},
		{"nvme+tcp://d", "rdma://a,b", "the last path that works"},
		{"nvme+tcp://b", "", "a path already"},
		{"nvme+tcp://d,nvme+tcp://d:4420", "", "a path already"},
		{"nvme+tcp://d/nqn.b", "", "another disk"},
		{"nvme+tcp://d/nqn.a/2", "", "another disk"},
		{"nvme+tcp://d/nqn.a/EUI.000000000000000A", "nvme+tcp://b/nqn.a/eui.000000000000000a", "+d:4420 -tcp b:4420 "},
		{"nvme+tcp://d/nqn.a/eui.000000000000000b", "", "another disk"},
		{"null:1G", "", "another disk"},
	} {
		added, removed, err := checkPaths(disk, list(c.add), list(c.remove))
		got := ""
		for _, u := range added {
			got += "+" + u.Address() + " "
		}
		for _, p := range removed {
			got += "-" + p.Transport + " " + p.Address + " "
		}
		if got != c.want && (got != "" || !strings.Contains(fmt.Sprint(err), c.want)) {
			t.Errorf("add %s, remove %s: got %q, %v; want %s", c.add, c.remove, got, err, c.want)
		}
	}
}
