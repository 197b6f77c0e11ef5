//go:build e2e

package lab

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// The lab is a host on which every sidecar is this test's own.
func TestStatusListsTheHostsDisks(t *testing.T) {
	rig.RequireLab(t)
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	remote := faultrig.Start(t, "--target", target.URL, "--copy", "avoid")
	load := remote.StartLoad(loadtest.Load{Seed: 1, Shapes: loadtest.Aligned, Length: 1 << 20})
	load.Advance(100)
	load.Finish(target.Namespace)

	users := rig.NewSidecar(t, "--target", "null:1G")
	users.AsUser, users.Socket = true, filepath.Join(rig.Dir(t), "a user's.sock")
	users.Start()

	remote.Must(os.MkdirAll(control.SystemFolder, 0o755))
	t.Cleanup(func() { _ = os.RemoveAll(control.SystemFolder) })
	crashed := rig.NewSidecar(t, "--target", "null:1G")
	crashed.Socket = filepath.Join(control.SystemFolder, "crashed.sock")
	crashed.Start()
	crashed.Kill()

	result := rig.Try(t, rig.Binary(t), "status", "--json")
	var disks []control.Status
	remote.Must(json.Unmarshal([]byte(result.Stdout), &disks))
	var got []string
	for _, s := range disks {
		got = append(got, s.Name+" "+s.State)
	}
	if want := []string{"a user's live", "crashed stopped", "disk live"}; !slices.Equal(got, want) || result.Code != 1 {
		t.Fatalf("got %q and exit code %d, want %q and 1", got, result.Code, want)
	}
	if s := disks[2]; s.RegMode != "direct" || s.PinnedBytes == 0 || s.BytesZeroCopy == 0 || len(s.Paths) != 1 || s.Paths[0].Transport != "rdma" {
		t.Errorf("the disk on RDMA: %+v", s)
	}
	t.Log("\n" + rig.Run(t, rig.Binary(t), "status", "disk"))

	denied := rig.Try(t, "setpriv", "--reuid=lab", "--regid=lab", "--clear-groups", rig.Binary(t), "set", remote.Socket, "--iops", "1")
	if denied.Code != 1 || !strings.Contains(denied.Stderr, "permission denied") || len(remote.Now().Limits) > 0 {
		t.Errorf("another user's change: exit code %d: %s", denied.Code, denied.Stderr)
	}
}
