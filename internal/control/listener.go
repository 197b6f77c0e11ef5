package control

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxClients is the most connections that one listener keeps open.
	maxClients = 64
	// clientGrace is how long a client may keep the server waiting before a new one
	// can take its place. A full backlog of 4,096 stalled clients then clears within [Timeout].
	clientGrace = 100 * time.Millisecond
	maxBody     = 64 << 10
)

// clientLimit leaves most of the process's descriptors to the disk.
func clientLimit() int {
	var files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) != nil {
		return maxClients
	}
	return int(min(max(files.Cur/16, 2), maxClients))
}

// cappedListener bounds the number of open connections. At the bound it closes the
// oldest one whose client has stalled, since a plain cap would let a few of those
// lock everyone else out.
type cappedListener struct {
	net.Listener
	limit int

	mu      sync.Mutex
	clients []*client // oldest first
	closed  bool
}

// client is a connection that carries one request.
type client struct {
	net.Conn
	listener *cappedListener
	// waitingSince is when the server began to wait for the request, or to write. It
	// is zero while the server works on the answer. The listener's lock guards it.
	waitingSince time.Time
}

func (l *cappedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &client{Conn: conn, listener: l}
	for {
		switch admitted, stalled, err := l.admit(c); {
		case err != nil:
			_ = conn.Close()
			return nil, err
		case admitted:
			return c, nil
		case stalled != nil:
			_ = stalled.Close()
		default:
			time.Sleep(5 * time.Millisecond)
		}
	}
}

// admit adds c if there is room. If not, it looks for a client to give way.
func (l *cappedListener) admit(c *client) (admitted bool, stalled *client, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return false, nil, net.ErrClosed
	}
	if len(l.clients) < l.limit {
		l.clients, c.waitingSince = append(l.clients, c), time.Now()
		return true, nil, nil
	}
	for _, other := range l.clients {
		if !other.waitingSince.IsZero() && time.Since(other.waitingSince) >= clientGrace {
			return false, other, nil
		}
	}
	return false, nil, nil
}

func (l *cappedListener) Close() error {
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	return l.Listener.Close()
}

func (c *client) Write(p []byte) (int, error) {
	c.setWaiting(time.Now())
	return c.Conn.Write(p)
}

func (c *client) Close() error {
	err, l := c.Conn.Close(), c.listener
	l.mu.Lock()
	defer l.mu.Unlock()
	l.clients = slices.DeleteFunc(l.clients, func(other *client) bool { return other == c })
	return err
}

func (c *client) setWaiting(since time.Time) {
	c.listener.mu.Lock()
	defer c.listener.mu.Unlock()
	c.waitingSince = since
}

type clientKey struct{}

func withClient(ctx context.Context, c net.Conn) context.Context {
	return context.WithValue(ctx, clientKey{}, c)
}

// keepPlace says that the server is not waiting for a request's client.
func keepPlace(r *http.Request) { r.Context().Value(clientKey{}).(*client).setWaiting(time.Time{}) }

// wholeRequests calls next once a request has arrived in full. From then until the
// answer is written, its connection keeps its place.
func wholeRequests(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
		if err != nil {
			const problem = "the request is too long, or came too slowly; send at most 64 KiB, at once"
			if strings.HasPrefix(r.URL.Path, "/v1/") {
				writeError(w, CodeBadRequest.Errorf(problem))
			} else {
				http.Error(w, problem, http.StatusBadRequest)
			}
			return
		}
		keepPlace(r)
		whole := r.WithContext(r.Context())
		whole.Body = io.NopCloser(bytes.NewReader(body))
		next.ServeHTTP(w, whole)
	})
}
