package settings

import "testing"

func TestNearest(t *testing.T) {
	known := []string{"socket-path", "socket-mode", "target", "blk-file", "read-only", "read-iops", "iops", "fd", "top", "status", "hostnqn"}
	for typed, want := range map[string]string{
		"socket": "socket-path", "Socket_Mode": "socket-mode", "traget": "target", "targets": "target", "file": "blk-file",
		"readonly": "read-only", "tpo": "top", "stat": "status", "host-nqn": "hostnqn", "iops-total": "iops",
		"banana": "", "x": "", "": "",
	} {
		got, near := Nearest(typed, known)
		if got == "" || near != (want != "") || near && got != want {
			t.Errorf("%q: got %q, near %t; want %q", typed, got, near, want)
		}
	}
}
