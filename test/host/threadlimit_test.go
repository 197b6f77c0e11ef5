//go:build e2e

package host

import (
	"fmt"
	"os"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/loadtest"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/faultrig"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// limitedSidecar serves a file with room for so many threads, as a user that has no
// other process.
func limitedSidecar(t *testing.T, threads int, args ...string) (*rig.Sidecar, *os.File) {
	t.Helper()
	file, err := os.Open(rig.File(t, 16<<20))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { file.Close() })
	s := rig.NewSidecar(t, append(args, "--blk-file", file.Name())...)
	program := rig.Dir(t) + "/vhost-blk-rdma"
	rig.Run(t, "install", s.Binary, program)
	s.Binary = program
	// The kernel counts threads for each user namespace, and lets root pass.
	limited := fmt.Sprintf(`unshare --user --map-current-user prlimit --nproc=%d "$@"`, threads)
	if os.Getuid() == 0 {
		limited = fmt.Sprintf(`setpriv --reuid=%d --regid=%[1]d --clear-groups --pdeathsig=keep prlimit --nproc=%d "$@"`, 3_000_000+os.Getpid(), threads)
	}
	wrap(t, s, limited)
	return s, file
}

func TestAFileDiskKeepsWithinAThreadLimit(t *testing.T) {
	for threads, workers := range map[int]string{13: "1", 16: "1", 24: "2", 48: "2"} {
		t.Run(fmt.Sprint(threads), func(t *testing.T) {
			s, file := limitedSidecar(t, threads, "--workers", workers)
			s.Env = []string{"GOMAXPROCS=8"}
			s.Start()
			load := faultrig.Attach(t, s).StartLoad(loadtest.Load{Seed: 1, Depth: 48, MaxSize: 16 << 10})
			load.Advance(5000)
			load.Finish(file)
			if code := s.Stop(); code != 0 {
				t.Errorf("exit code %d", code)
			}
		})
	}
}

func TestAThreadLimitThatIsTooLowIsNamed(t *testing.T) {
	s, _ := limitedSidecar(t, 12, "--workers", "1")
	s.WantRefusal(1, "12 threads", "TasksMax")
}
