package main

import (
	"encoding/json"
	"errors"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
)

// inState is a disk whose storage stays in one state.
type inState struct{ socket, state string }

func (s inState) Status() control.Status {
	status := control.Status{Socket: s.socket, State: s.state}
	status.Complete()
	return status
}

func (inState) Apply(control.Change) error { return errors.ErrUnsupported }

func TestStatusIsAHealthCheck(t *testing.T) {
	host := control.Host{Folders: []string{t.TempDir()}, Proc: t.TempDir()}
	check := func(names string, wantCode int, wantText string) {
		t.Helper()
		var text, data strings.Builder
		code := report(showStatus(t.Context(), &text, host, strings.Fields(names), false))
		if code != wantCode || !strings.Contains(text.String(), wantText) {
			t.Errorf("status %s: exit code %d, want %d and %q:\n%s", names, code, wantCode, wantText, &text)
		}
		code = report(showStatus(t.Context(), &data, host, strings.Fields(names), true))
		object := len(strings.Fields(names)) == 1
		if code != wantCode || !json.Valid([]byte(data.String())) || strings.HasPrefix(data.String(), "[") == object {
			t.Errorf("status %s --json: exit code %d:\n%s", names, code, &data)
		}
	}
	serve := func(name, state string) {
		socket := filepath.Join(host.Folders[0], name+".sock")
		server, err := control.Start(socket, inState{socket, state}, http.NotFoundHandler(), zap.NewNop())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(server.Close)
	}

	check("", 0, "No disk")
	check("a", 1, "")
	serve("a", control.StateLive)
	check("", 0, "\na ")
	serve("b", control.StateDegraded)
	check("", 3, "\nb ")
	serve("c", control.StateWaiting)
	check("", 1, "c: no path is usable")
	check("a", 0, "a: live")
	check("b", 3, "b: degraded")
	check("a d", 1, "stopped")
}
