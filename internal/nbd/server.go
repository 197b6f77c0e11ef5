// Package nbd serves disks over the Network Block Device protocol, with the parts that
// backup and imaging tools use: structured replies, block status and dirty bitmaps.
//
// After the handshake a connection has a few workers. They take turns at the socket to
// receive one chunk of a request, and each then calls the [Device] and sends its reply
// itself. So the chunks of one large request run in parallel, and no data is queued or
// copied. A worker holds at most one buffer, and whoever holds one waits only for the
// client, for no longer than [StallTimeout] without progress.
package nbd

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"
)

const (
	// ChunkSize is the most that one call of Device.Read or Writer.Write moves.
	ChunkSize = 512 << 10
	// MaxRequest bounds a read or write, and is advertised as the maximum block size.
	MaxRequest = 32 << 20
	// MaxConnections counts those in the handshake too. One more is closed at once.
	MaxConnections = 16
	// StallTimeout is how long a client may take no byte of a reply.
	StallTimeout = 30 * time.Second

	acceptRetryDelay = 100 * time.Millisecond
)

// Server is a set of exports. Its fields must not change while it serves.
type Server struct {
	Exports []Export    // if there is just one, it is also the default export ("")
	Logger  *zap.Logger // may be nil
	// Stalled, if not nil, is called when a client in the transmission phase has taken
	// no byte of a reply for StallTimeout. The connection is closed, and its buffers are
	// released, when Stalled returns, so it must not wait for either.
	Stalled func()
}

// Serve closes l and every connection when ctx ends, and returns once no call of a
// Device is under way and all buffers are released. The end of ctx is not an error.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	var connections sync.WaitGroup
	defer connections.Wait()
	defer l.Close()
	for i := range s.Exports {
		if err := s.Exports[i].validate(); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { l.Close() })

	slots := make(chan struct{}, MaxConnections)
	for {
		socket, err := l.Accept()
		switch {
		case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
			time.Sleep(acceptRetryDelay)
			continue
		case err != nil && ctx.Err() != nil:
			return nil
		case err != nil:
			return fmt.Errorf("accepting an NBD client: %w", err)
		}
		select {
		case slots <- struct{}{}:
			connections.Go(func() {
				defer func() { <-slots }()
				s.serveConn(ctx, socket)
			})
		default:
			socket.Close()
			s.logger().Warn("refused an NBD client: too many connections", zap.Int("limit", MaxConnections))
		}
	}
}

func (s *Server) logger() *zap.Logger {
	if s.Logger == nil {
		return zap.NewNop()
	}
	return s.Logger
}

func (s *Server) serveConn(ctx context.Context, socket net.Conn) {
	defer socket.Close()
	connCtx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	context.AfterFunc(connCtx, func() { socket.Close() })

	in := bufio.NewReader(socket)
	agreed, err := negotiate(s, socket, in)
	if err == nil {
		transmit(connCtx, abort, agreed, in, newSender(socket, s.Stalled))
		err = context.Cause(connCtx)
	}
	if err != nil && ctx.Err() == nil && !clientLeft(err) {
		s.logger().Warn("closed an NBD connection", zap.Error(err))
	}
}

func clientLeft(err error) bool {
	return errors.Is(err, errAborted) || errors.Is(err, io.EOF) ||
		errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)
}
