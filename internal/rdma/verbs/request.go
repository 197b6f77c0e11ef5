package verbs

// #include "batch.h"
import "C"

import (
	"context"
	"errors"
	"runtime"

	"golang.org/x/sys/unix"
)

// sendRequest sends the connection request, and gives up when ctx ends.
//
// Soft-iWARP makes its TCP connection inside the call, and waits two minutes for a
// peer that is silent. A signal ends that wait, but Go's handlers have the kernel repeat
// the call. So the channel's descriptor is first made one that refuses the repetition.
func (e *endpoint) sendRequest(ctx context.Context, param *C.struct_rdma_conn_param) error {
	const what = "send the connection request"
	channel := int(e.channel.fd)
	unwritable, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return failed(what, err)
	}
	defer unix.Close(unwritable)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread, interrupted := unix.Gettid(), make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		_ = unix.Dup3(unwritable, channel, unix.O_CLOEXEC)
		_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG) // which the runtime takes for its own
	})
	result, errno := C.rdma_connect(e.id, param)
	if !stop() {
		<-interrupted
		if raw, err := e.events.file.SyscallConn(); err == nil {
			_ = raw.Control(func(duplicate uintptr) { _ = unix.Dup3(int(duplicate), channel, unix.O_CLOEXEC) })
		}
		return ctx.Err()
	}
	switch {
	case result == 0:
		return nil
	case errors.Is(errno, unix.ECONNREFUSED): // as an iWARP card reports it
		return &RejectError{Reason: -int(unix.ECONNREFUSED)}
	}
	return failed(what, errno)
}
