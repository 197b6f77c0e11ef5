//go:build e2e

package host

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// A folder in the file's place is unreadable for root too.
func TestCommandsNameAHostNQNFileThatTheyCannotRead(t *testing.T) {
	t.Parallel()
	url, etc := newFakeStorage(t, 1, nil).ports[0].URL(), rig.Dir(t)
	if err := os.MkdirAll(filepath.Join(etc, "nvme", "hostnqn"), 0o755); err != nil {
		t.Fatal(err)
	}
	withEtc := []string{"--map-root-user", "--mount", "sh", "-c", `mount --bind "$0" /etc && exec "$@"`, etc, rig.Binary(t)}
	for _, command := range [][]string{{"discover", "--by-id", url}, {"volume", "status", url}, {"doctor", "--target", url}} {
		if result := rig.Try(t, "unshare", append(withEtc, command...)...); strings.Count(result.Stderr, "/etc/nvme/hostnqn") != 1 {
			t.Errorf("%s: want the file named once, got %q", command[0], result.Stderr)
		}
	}
}
