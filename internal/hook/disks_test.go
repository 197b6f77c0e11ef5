package hook

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"reflect"
	"sync/atomic"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

const domainWithDisk = `<domain><metadata><sidecar xmlns="` + qemu.MetadataNamespace + `" name="vm"><disk name="root">
	<target>a</target><serial>"b" # c</serial><target>d</target></disk></sidecar></metadata></domain>`

// serveAPI stands in for the sidecar that systemctl would have started.
func serveAPI(t *testing.T, h Host) *http.ServeMux {
	t.Helper()
	check(t, os.Mkdir(h.Dir+"/vm", 0o700))
	listener, err := net.Listen("unix", h.Dir+"/vm/vm.api")
	check(t, err)
	routes := http.NewServeMux()
	routes.HandleFunc("GET /v1/disks", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "[]") })
	server := &http.Server{Handler: routes}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
	return routes
}

// refuseDisks answers the first calls that add a disk with codes, and later ones with success.
func refuseDisks(t *testing.T, h testHost, codes ...control.Code) (calls *atomic.Int64) {
	calls = new(atomic.Int64)
	h.routes.HandleFunc("PUT /v1/disks/root", func(w http.ResponseWriter, r *http.Request) {
		var disk control.NewDisk
		err := json.NewDecoder(r.Body).Decode(&disk)
		if want := (control.Settings{"target": {"a", "d"}, "serial": {`"b" # c`}}); !reflect.DeepEqual(disk.Settings, want) {
			t.Errorf("the sidecar got %+v (%v)", disk, err)
		}
		if n := int(calls.Add(1)); n <= len(codes) {
			w.WriteHeader(http.StatusBadGateway)
			fmt.Fprintf(w, `{"error": {"code": %q, "message": "disk root: the cause"}}`, codes[n-1])
		} else {
			fmt.Fprint(w, "{}")
		}
	})
	return calls
}

func TestPrepareWaitsOutABriefOutage(t *testing.T) {
	h, _ := newHost(t, "")
	calls := refuseDisks(t, h, control.CodeUnreachable)
	check(t, run(t, h, "guest", "prepare", domainWithDisk))
	if calls.Load() != 2 {
		t.Errorf("the disk was added %d times, want 2", calls.Load())
	}
}

func TestPrepareGivesUpOnBadSettingsAtOnce(t *testing.T) {
	h, _ := newHost(t, "")
	refuseDisks(t, h, control.CodeInvalid)
	if err := run(t, h, "guest", "prepare", domainWithDisk); fmt.Sprint(err) != "disk root: the cause" {
		t.Errorf("got %v", err)
	}
	if h.claimant("vm") != "" {
		t.Error("the name is still claimed")
	}
}
