package faultrig

import (
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// AddAndRemove gives a sidecar from [rig.StartSections] a second disk, writes to it and
// removes it, so many times. The sidecar may not grow, and no socket may stay.
func (d *Disk) AddAndRemove(url string, times int) {
	d.t.Helper()
	client := control.NewClient(d.Socket)
	cycle := func(n int) {
		added, err := client.Add(d.t.Context(), "passing", control.NewDisk{Settings: control.Settings{"target": {url}}})
		d.Must(err)
		passing := &Disk{t: d.t}
		passing.VM, err = frontend.Dial(added.Socket, frontend.Options{Timeout: rig.Patience, Memory: frontend.MemoryOptions{Size: 2 << 20}})
		d.Must(err)
		if n > 0 {
			passing.Expect(0, byte(n-1))
		}
		passing.Write(0, byte(n))
		d.Must(passing.VM.Close())
		rig.Eventually(d.t, "the removal", func() bool {
			err = client.Remove(d.t.Context(), "passing", control.Removal{})
			return control.CodeOf(err) != control.CodeInUse
		})
		if d.Must(err); rig.Listening(added.Socket) || rig.Listening(added.Socket+control.Suffix) {
			d.t.Fatal("a removed disk still listens")
		}
	}
	cycle(0)
	before := d.Usage()
	for n := range times {
		cycle(1 + n)
	}
	d.t.Logf("before %d disks: %+v; after them: %+v", times, before, d.ExpectNoGrowth(before))
}
