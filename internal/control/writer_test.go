package control

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
)

func TestHealthFollowsTheRightToWrite(t *testing.T) {
	const problem, noPath = "another VM holds the volume", "no path is usable; requests wait for one"
	blocked, live := Writer{State: WriterWaiting, Problem: problem}, []Path{{State: StateLive}}
	for name, c := range map[string]struct {
		status   Status
		health   Health
		problems []string
	}{
		"a running VM waits":         {Status{State: StateWaiting, Paths: live, Writer: blocked}, Down, []string{problem}},
		"though storage is live":     {Status{State: StateLive, Paths: live, Writer: blocked}, Down, []string{problem}},
		"and has no path either":     {Status{State: StateWaiting, Writer: blocked}, Down, []string{problem, noPath}},
		"a paused VM has lost it":    {Status{State: StateLive, Paths: live, Writer: Writer{State: WriterLost}}, Healthy, nil},
		"its paths are inaccessible": {Status{State: StateWaiting, Paths: live, Writer: Writer{State: WriterHeld}}, Down, []string{noPath}},
	} {
		if got := c.status.problems(); c.status.Health() != c.health || !slices.Equal(got, c.problems) {
			t.Errorf("%s: health %d, with the problems %q", name, c.status.Health(), got)
		}
	}
}

func TestAnUnconfirmedFenceHasNoCountdown(t *testing.T) {
	s := Status{Disk: Disk{Size: 4096}, Fences: []Fence{{Length: 4096, RemainingSeconds: 2, Unconfirmed: true}}}
	if got := s.describeFences(); !strings.Contains(got[0], "until the target's disk answers") {
		t.Errorf("got %q", got)
	}
}

func TestWriterMetrics(t *testing.T) {
	status := func() Status {
		return Status{Name: "d", Durability: "flush", Writer: Writer{Protection: ProtectionLock, State: WriterLost, Problem: "taken"}}
	}
	response := httptest.NewRecorder()
	metricsHandler(func() []Status { return []Status{status()} }).ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/metrics", nil))
	for _, want := range []string{
		`writer_state{disk="d",state="lost"} 1`, `writer_state{disk="d",state="held"} 0`,
		`writer_protection{disk="d",protection="lock"} 1`, `writer_blocked{disk="d"} 1`, `durability{disk="d",mode="flush"} 1`,
	} {
		if !strings.Contains(response.Body.String(), "vhost_blk_rdma_"+want) {
			t.Errorf("missing: %s", want)
		}
	}
}
