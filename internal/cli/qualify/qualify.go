// Package qualify tests this host's RDMA adapter against a real target, with no VM.
//
// A run is a series of sessions. Each builds the sidecar's stack with one choice of
// settings inside this process, and plays the VM on the other end of a socket pair:
//
//	loadtest or bench → frontend → vhostuser → disk → nvme → rdmaclient → target
//
// So a run makes no socket and no state file. Before each session it checks that nobody
// else has the volume, and a session that writes owns the volume as any VM does.
package qualify

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/doctor"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmetcp"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/rdmaclient"
)

// DefaultDuration is a good [Options.Duration].
const DefaultDuration = 2 * time.Second

// Options describe a run.
type Options struct {
	Target nvmeof.URL
	// Overwrite lets the run destroy the volume's data. Without it, the run only reads.
	Overwrite bool
	// Force allows that on a volume that holds data and has no reservations.
	Force bool
	// Duration is the length of each load.
	Duration time.Duration
	// Modes are the registration modes to try beside the default settings; all if empty.
	Modes []rdmaclient.Mode

	// NVMe has the host's name, its keys and the folder of locks.
	NVMe nvme.Options
	// RDMA chooses the device and the traffic class. The run sets what concerns memory.
	RDMA rdmaclient.Options
	TCP  nvmetcp.Options

	Version string
	// Progress gets a line for each step.
	Progress io.Writer
}

// ErrInterrupted is the error of a run whose context ended.
var ErrInterrupted = errors.New("interrupted")

// run is the state of one call of [Run].
type run struct {
	Options
	report   Report
	redactor redactor
	// inspector reaches the target between sessions, in the plainest way.
	inspector nvmeof.Transports
	volume    nvme.VolumeStatus
	device    rdmaclient.DeviceReport // zero over TCP
	// contents is the range that a run without Overwrite compares its reads with.
	contents []byte
}

// Run returns a report even with an error, which says why the run failed or ended early.
// Neither holds a key.
func Run(ctx context.Context, o Options) (Report, error) {
	began := time.Now()
	r := &run{Options: o, redactor: newRedactor(o.NVMe.HostSecret, o.NVMe.ControllerSecret), report: newReport(o, began)}
	err := r.steps(ctx)
	if ctx.Err() != nil {
		// What the steps made of the interruption is no news, but a key that is left is.
		if err = ErrInterrupted; r.report.LeftReserved {
			err = fmt.Errorf("%w; %w", err, r.leftReserved())
		}
	} else if err == nil {
		err = r.report.failure()
	}
	if err != nil {
		r.report.Error = err.Error()
	}
	r.report.OK, r.report.Seconds = err == nil, time.Since(began).Seconds()
	report, redactErr := r.redactor.report(r.report)
	if err == nil || redactErr != nil {
		return report, redactErr
	}
	return report, redactedError{report.Error, err}
}

func newReport(o Options, began time.Time) Report {
	var host unix.Utsname
	_ = unix.Uname(&host)
	return Report{
		Version: o.Version, Started: began.UTC().Format(time.RFC3339), Target: o.Target.String(), Overwrite: o.Overwrite,
		Kernel: unix.ByteSliceToString(host.Release[:]), Architecture: runtime.GOARCH, CPUs: runtime.NumCPU(), TrafficClass: o.RDMA.TrafficClass,
		Findings: []doctor.Finding{}, Cases: []Case{}, Measurements: []Measurement{},
		Counters: map[string]uint64{}, LeftOut: []string{}, Recommendations: []string{},
	}
}

func (r *run) steps(ctx context.Context) error {
	if err := nvmeof.OneDisk([]nvmeof.URL{r.Target}, &r.NVMe); err != nil {
		return err
	}
	client, err := rdmaclient.New(plainest.rdmaOptions(r.RDMA))
	if err != nil {
		return err
	}
	defer client.Close()
	r.inspector = nvmeof.Transports{RDMA: client, TCP: r.TCP}

	r.say("Checking %v\n", r.Target)
	if err := r.chooseVolume(ctx); err != nil {
		return err
	}
	r.examine(ctx, client.Status())
	if err := r.prepareVolume(ctx); err != nil {
		return err
	}
	if err := r.verifyAll(ctx); err != nil {
		return err
	}
	if r.report.failure() != nil {
		r.leaveOut("Speed was not measured, because a check failed.")
	} else if err := r.measureAll(ctx); err != nil {
		return err
	}
	r.report.Recommendations = recommend(&r.report, r.device)
	return nil
}

func (r *run) overRDMA() bool { return r.Target.Transport == nvmeof.RDMA }

// examine runs doctor's checks on the host, the target, and the device that reached it.
func (r *run) examine(ctx context.Context, used rdmaclient.Status) {
	checks := []doctor.Check{doctor.Host(0)}
	if len(used.Devices) == 0 {
		r.leaveOut("No RDMA device was tested, because the URL names NVMe/TCP.")
	} else {
		d, o := used.Devices[0], r.RDMA
		o.Device, o.Port = d.Name, d.Port
		r.report.Port, r.report.PathMTU = d.Port, d.PathMTU
		devices, err := rdmaclient.Probe(ctx, o)
		if len(devices) > 0 {
			r.device = devices[0]
			// The device's other ports carry nothing of this run.
			r.device.Ports = slices.DeleteFunc(r.device.Ports, func(p rdmaclient.PortReport) bool { return p.Number != d.Port })
			r.report.Device, _ = json.Marshal(r.device)
			devices[0] = r.device
		}
		checks = append(checks, doctor.ProbedDevices(devices, err, o.TrafficClass))
	}
	checks = append(checks, doctor.Targets(r.inspector, []nvmeof.URL{r.Target}, r.NVMe))
	r.report.Findings = doctor.Run(ctx, checks).Findings
}

func (r *run) leaveOut(what string) { r.report.LeftOut = append(r.report.LeftOut, what) }

func (r *run) say(format string, args ...any) {
	if r.Progress != nil {
		fmt.Fprint(r.Progress, r.redactor.text(fmt.Sprintf(format, args...)))
	}
}
