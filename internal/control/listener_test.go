package control

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
)

// stall opens connections that each send text, and then neither send nor read.
func stall(t *testing.T, n int, network, address, text string) (conns []net.Conn) {
	t.Helper()
	for range n {
		conn, err := net.Dial(network, address)
		must(t, err)
		t.Cleanup(func() { conn.Close() })
		fmt.Fprint(conn, text)
		conns = append(conns, conn)
	}
	return conns
}

// stillOpen counts the connections that the server has not closed.
func stillOpen(conns []net.Conn) (n int) {
	for _, conn := range conns {
		_ = conn.SetReadDeadline(time.Now().Add(5 * time.Millisecond))
		if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
			n++
		}
	}
	return n
}

func TestStalledClientsNeitherPileUpNorLockOthersOut(t *testing.T) {
	for name, text := range map[string]string{
		"silent":         "",
		"half a header":  "GET /metrics HTTP/1.1\r\nHo",
		"half a body":    "POST /settings HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{",
		"idle after one": "GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n",
		"long profile":   "GET /debug/pprof/heap?seconds=600 HTTP/1.1\r\nHost: a\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			socket := filepath.Join(t.TempDir(), "a")
			start(t, socket)
			metrics := startMetrics(t, socket)
			controllers := stall(t, 2*maxClients, "unix", socket+Suffix, text)
			scrapers := stall(t, 2*maxClients, "tcp", metrics.String(), text)

			// Both give up before the server's own deadlines would make room.
			_, err := NewClient(socket).Status(t.Context())
			must(t, err)
			if code, _ := get(t, &http.Client{Timeout: Timeout}, "http://"+metrics.String()+"/metrics"); code != http.StatusOK {
				t.Errorf("a scrape gave %d", code)
			}
			if a, b := stillOpen(controllers), stillOpen(scrapers); a > maxClients || b > maxClients {
				t.Errorf("%d control and %d metrics connections are open", a, b)
			}
		})
	}
}

// slow is a sidecar whose changes take until the test lets them end.
type slow struct {
	fake
	step chan struct{}
}

func (s *slow) Apply(Change) error {
	s.step <- struct{}{}
	<-s.step
	return nil
}

func TestAClientThatWaitsForItsAnswerKeepsItsPlace(t *testing.T) {
	socket, sidecar := filepath.Join(t.TempDir(), "a"), &slow{step: make(chan struct{})}
	server, err := Start(socket, sidecar, http.NotFoundHandler(), zap.NewNop())
	must(t, err)
	defer server.Close()
	waiting := stall(t, 1, "unix", socket+Suffix, "POST /settings HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}")[0]
	<-sidecar.step
	stall(t, 2*maxClients, "unix", socket+Suffix, "")
	_, err = NewClient(socket).Status(t.Context())
	sidecar.step <- struct{}{}
	must(t, err)
	if answer, _ := io.ReadAll(waiting); !strings.HasPrefix(string(answer), "HTTP/1.1 200") {
		t.Errorf("got %.40q", answer)
	}
}

func TestAStalledClientIsDroppedAtItsDeadline(t *testing.T) {
	t.Parallel()
	socket := filepath.Join(t.TempDir(), "a")
	start(t, socket)
	conn := stall(t, 1, "unix", socket+Suffix, "POST /settings HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")[0]
	must(t, conn.SetReadDeadline(time.Now().Add(4*requestTime)))
	_, err := io.ReadAll(conn)
	must(t, err)
}
