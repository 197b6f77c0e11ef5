package sidecar

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"
)

// interruptible stops waiting for read when ctx ends. It is for work on files that
// can hang in the kernel, such as a pipe with no writer or a dead NFS mount. read
// may go on afterwards, so it must change nothing that the caller uses then.
func interruptible[T any](ctx context.Context, read func() (T, error)) (T, error) {
	var (
		value, none T
		err         error
	)
	done := make(chan struct{})
	go func() {
		defer close(done)
		value, err = read()
	}()
	select {
	case <-done:
		return value, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// interruptibleOpen is interruptible, and closes what opens too late.
func interruptibleOpen[T io.Closer](ctx context.Context, open func() (T, error)) (none T, err error) {
	opened, failed := make(chan T), make(chan error, 1)
	go func() {
		value, err := open()
		if err != nil {
			failed <- err
			return
		}
		select {
		case opened <- value:
		case <-ctx.Done():
			_ = value.Close()
		}
	}()
	select {
	case value := <-opened:
		return value, nil
	case err := <-failed:
		return none, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// patiently is interruptible for as long as a reload or a connection waits for a file.
func patiently[T any](read func() (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(context.Background(), readPatience)
	defer cancel()
	value, err := interruptible(ctx, read)
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("a file could not be read in %v; check the file system that holds the settings, keys and pid file", readPatience)
	}
	return value, err
}

const readPatience = 5 * time.Second
