//go:build e2e

package verbs

import (
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

func TestLabRealLibmlx5HasEveryCallAndDisownsOtherDevices(t *testing.T) {
	_, err := mlx5For(openByName(t, rig.FabricDevice()).context.device)
	if err == nil || !strings.Contains(err.Error(), "ConnectX-4") {
		t.Errorf("got %v", err)
	}
}
