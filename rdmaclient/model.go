//go:build model

package rdmaclient

import "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/testing/instant"

// The build that scripts/bench uses to measure our own cost reaches no real device.
func init() { provider = instant.Machine }
