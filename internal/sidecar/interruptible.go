package sidecar

import "context"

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
