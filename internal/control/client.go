package control

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// ErrNotRunning says that no sidecar is behind a socket.
var ErrNotRunning = errors.New("no sidecar is running")

const (
	// Timeout is how long a client waits, if its context has no deadline.
	Timeout   = 10 * time.Second
	maxAnswer = 16 << 20
)

// Client talks to one sidecar. It holds no connection between calls.
type Client struct {
	socket string
	http   http.Client
}

// NewClient takes the path of a disk's vhost-user socket, which it never connects to, or
// that of a sidecar's own control socket.
func NewClient(socket string) *Client {
	return &Client{socket: socket, http: http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			if real, err := filepath.EvalSymlinks(socket); err == nil && !isSocket(controlPath(socket)) {
				return dial(ctx, controlPath(real))
			}
			return dial(ctx, controlPath(socket))
		},
	}}}
}

// Status reads the disk's status.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return c.call(ctx, http.MethodGet, "/status", nil)
}

// Apply changes settings, and returns the status that follows.
func (c *Client) Apply(ctx context.Context, change Change) (Status, error) {
	body, err := json.Marshal(change)
	if err != nil {
		return Status{}, err
	}
	return c.call(ctx, http.MethodPost, "/settings", body)
}

// withPatience gives ctx a deadline if it has none.
func withPatience(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, Timeout)
}

func (c *Client) send(ctx context.Context, method, path string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://sidecar"+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := c.http.Do(request)
	if err != nil {
		return nil, c.explain(err)
	}
	return response, nil
}

// call is for the routes of one disk, which sidecars of every version have.
func (c *Client) call(ctx context.Context, method, path string, body []byte) (Status, error) {
	ctx, cancel := withPatience(ctx)
	defer cancel()
	response, err := c.send(ctx, method, path, body)
	if err != nil {
		return Status{}, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	if err != nil {
		return Status{}, c.explain(err)
	}
	if code := response.StatusCode; code == http.StatusBadRequest || code == http.StatusUnprocessableEntity {
		return Status{}, errors.New(Printable(strings.TrimSpace(string(answer))))
	}
	var status Status
	if json.Unmarshal(answer, &status) != nil || status.State == "" {
		return Status{}, fmt.Errorf("%s belongs to some other program; check the path", controlPath(c.socket))
	}
	return status, nil
}

func (c *Client) explain(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist) && isSocket(c.socket):
		return fmt.Errorf("%w on %s, though the socket is there: it is starting or fails to, or another program serves it; see its log", ErrNotRunning, c.socket)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR):
		return fmt.Errorf("%w on %s; start it, or check the path", ErrNotRunning, c.socket)
	case errors.Is(err, unix.ECONNREFUSED):
		return fmt.Errorf("%w on %s: it crashed or was killed; start it again, or remove %s", ErrNotRunning, c.socket, controlPath(c.socket))
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%s: %w; run this as root or as the sidecar's user", controlPath(c.socket), unix.EACCES)
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("the sidecar on %s does not answer in time; see whether its process is stopped or starved", c.socket)
	}
	return fmt.Errorf("ask the sidecar on %s: %w", c.socket, cause(err))
}

// Survey asks about many disks at once, and lists each once. A sidecar's own socket stands
// for all its disks. Whatever gives no answer has the state [StateStopped] or
// [StateUnknown], and the reason as its problem.
func Survey(ctx context.Context, sockets []string) []Status {
	answers := make([][]Status, len(sockets))
	var asking sync.WaitGroup
	for i, socket := range sockets {
		asking.Go(func() {
			var err error
			if answers[i], err = NewClient(socket).statuses(ctx); err != nil {
				status := Status{Socket: socket, State: StateUnknown, Problems: []string{err.Error()}}
				if errors.Is(err, ErrNotRunning) {
					status.State = StateStopped
				}
				status.Complete()
				answers[i] = []Status{status}
			}
		})
	}
	asking.Wait()
	all := []Status{}
	for _, s := range slices.Concat(answers...) {
		same := func(other Status) bool { return other.PID == s.PID && other.Socket == s.Socket && other.Name == s.Name }
		if s.Sidecar == "" || !slices.ContainsFunc(all, same) {
			all = append(all, s)
		}
	}
	return all
}

func (c *Client) statuses(ctx context.Context) (all []Status, err error) {
	if !IsSidecar(c.socket) {
		status, err := c.Status(ctx)
		return []Status{status}, err
	}
	disks, err := c.Disks(ctx)
	for _, disk := range disks {
		all = append(all, disk.Status)
	}
	return all, err
}
