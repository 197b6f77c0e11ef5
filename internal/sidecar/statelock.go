package sidecar

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/sys/statelock"
)

const lockSuffix = statelock.Suffix

type stateLock = statelock.Lock

// lockState is [statelock.Acquire], with the command's flag in its errors.
func lockState(ctx context.Context, state string, patience time.Duration, log *zap.Logger) (*stateLock, error) {
	lock, err := statelock.Acquire(ctx, state, patience, log)
	if err != nil && !errors.Is(err, ctx.Err()) {
		err = fmt.Errorf("%w with --state-file", err)
	}
	return lock, err
}
