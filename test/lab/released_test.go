//go:build e2e

package lab

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// names lists the paths of all keys in decoded JSON.
func names(prefix string, value any) (all []string) {
	switch value := value.(type) {
	case map[string]any:
		for key, inner := range value {
			all = append(append(all, prefix+key), names(prefix+key+".", inner)...)
		}
	case []any:
		for _, inner := range value {
			all = append(all, names(prefix, inner)...)
		}
	}
	return all
}

func TestWhatTheLastReleaseOfferedStays(t *testing.T) {
	target := rig.NewTarget(t, rig.NamespaceOptions{})
	settings := rig.Dir(t) + "/vm1.conf"
	if err := os.WriteFile(settings, []byte("target = "+target.URL+"\nserial = \"vm #1\"\nwrite-iops = 2k,burst=10k,for=30s\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	offered := func(binary string) (all []string, status rig.Status) {
		for _, command := range strings.Fields("serve status config attach detach top set doctor discover bench completion help") {
			for _, flag := range regexp.MustCompile(`(?m)^ +(?:-\w, )?(--[\w-]+)`).FindAllStringSubmatch(rig.Run(t, binary, "help", command), -1) {
				all = append(all, command+" "+flag[1])
			}
		}
		port := fmt.Sprint("127.0.0.1:", rig.FreePort(t))
		sidecar := rig.NewSidecar(t, "--config", settings, "--metrics", port)
		sidecar.Binary = binary
		sidecar.Start()
		defer sidecar.Stop()
		disk := faultrig.Attach(t, sidecar)
		defer disk.VM.Close()
		disk.Write(0, 1)
		var fields any
		sidecar.DecodeStatus(&fields)
		response, err := http.Get("http://" + port + "/metrics")
		disk.Must(err)
		defer response.Body.Close()
		metrics, err := io.ReadAll(response.Body)
		disk.Must(err)
		return slices.Concat(all, names("", fields), regexp.MustCompile(`# TYPE vhost.*`).FindAllString(string(metrics), -1)), sidecar.Status()
	}
	before, then := offered(rig.ReleasedBinary(t))
	after, now := offered(rig.Binary(t))
	if gone := slices.DeleteFunc(slices.Clone(before), func(name string) bool { return slices.Contains(after, name) }); len(gone) > 0 || len(before) < 200 {
		t.Errorf("of %d flags, fields and metrics, these are gone: %q", len(before), gone)
	}
	for _, field := range []string{"name", "target", "disk", "limits"} {
		if !reflect.DeepEqual(then.Value(field), now.Value(field)) {
			t.Errorf("%s was %v, and is %v", field, then.Value(field), now.Value(field))
		}
	}
}
