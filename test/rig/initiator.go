package rig

import (
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/google/uuid"
)

// Initiator is the kernel's NVMe-oF host, driven by nvme-cli. It has a host NQN
// and ID of its own, so the target takes it for another machine.
type Initiator struct {
	t         testing.TB
	device    string // The controller's. All initiators would share the disk's, as its paths.
	blockSize int64
}

// ConnectInitiator connects to the subsystem of a sidecar's --target, which must
// have only namespace 1.
func ConnectInitiator(t testing.TB, target string) *Initiator {
	t.Helper()
	RequireLab(t)
	u, err := url.Parse(target)
	must(t, err)
	transport, nqn, id := strings.TrimPrefix(u.Scheme, "nvme+"), strings.Split(u.Path, "/")[1], uuid.NewString()
	Run(t, "modprobe", "nvme-"+transport)
	var controller struct{ Device string }
	must(t, json.Unmarshal([]byte(Run(t, "nvme", "connect", "--output-format=json", "--nr-io-queues=1", "--queue-size=16",
		"--keep-alive-tmo=60", "--reconnect-delay=1", "--transport", transport, "--traddr", u.Hostname(), "--trsvcid", u.Port(),
		"--nqn", nqn, "--hostid", id, "--hostnqn", "nqn.2014-08.org.nvmexpress:uuid:"+id)), &controller))
	sys := "/sys/class/nvme/" + controller.Device
	t.Cleanup(func() { writeAttribute(t, sys+"/delete_controller", 1) })

	var sizes []string
	Eventually(t, "the kernel to find the namespace", func() bool {
		sizes, _ = filepath.Glob(sys + "/nvme*n*/queue/logical_block_size")
		return len(sizes) > 0
	})
	blockSize, err := strconv.ParseInt(readAttribute(t, sizes[0]), 10, 64)
	must(t, err)
	return &Initiator{t, "/dev/" + controller.Device, blockSize}
}

// Disk is the block device of the first namespace.
func (i *Initiator) Disk() (path string) {
	i.t.Helper()
	Eventually(i.t, "the kernel's disk", func() bool {
		links, _ := filepath.Glob("/sys/class/nvme-subsystem/*/" + filepath.Base(i.device))
		for _, link := range links {
			if disks, _ := filepath.Glob(filepath.Dir(link) + "/nvme*n1"); len(disks) > 0 {
				path = "/dev/" + filepath.Base(disks[0])
			}
		}
		_, err := os.Stat(path)
		return err == nil
	})
	return path
}

// Write writes whole blocks, and returns false if the target answers with a
// reservation conflict.
func (i *Initiator) Write(offset int64, data []byte) bool {
	i.t.Helper()
	file := Dir(i.t) + "/data"
	must(i.t, os.WriteFile(file, data, 0o600))
	r := Try(i.t, "nvme", "write", i.device, "--namespace-id=1", "--force", "--data", file, fmt.Sprint("--data-size=", len(data)),
		fmt.Sprint("--start-block=", offset/i.blockSize), fmt.Sprint("--block-count=", int64(len(data))/i.blockSize-1))
	if r.Code != 0 && !strings.Contains(r.Stderr, "Reservation Conflict") {
		i.t.Fatalf("nvme write: exit code %d\n%s%s", r.Code, r.Stdout, r.Stderr)
	}
	return r.Code == 0
}

// Register registers a reservation key.
func (i *Initiator) Register(key uint64) {
	i.t.Helper()
	Run(i.t, "nvme", "resv-register", i.device, "--namespace-id=1", "--rrega=0", fmt.Sprint("--nrkey=", key))
}

// Acquire takes a Write Exclusive reservation with a registered key.
func (i *Initiator) Acquire(key uint64) {
	i.t.Helper()
	Run(i.t, "nvme", "resv-acquire", i.device, "--namespace-id=1", "--racqa=0", "--rtype=1", fmt.Sprint("--crkey=", key))
}

// Reservations is what a Reservation Report says.
type Reservations struct {
	Holder uint64   // The key that holds the reservation, or 0.
	Keys   []uint64 // Of all registrants.
}

// Report reads the namespace's reservations.
func (i *Initiator) Report() (r Reservations) {
	i.t.Helper()
	var report struct {
		Registrants []struct {
			Status uint8  `json:"rcsts"`
			Key    uint64 `json:"rkey"`
		} `json:"regctlext"`
	}
	must(i.t, json.Unmarshal([]byte(Run(i.t, "nvme", "resv-report", i.device, "--namespace-id=1", "--eds", "--numd=1023", "--output-format=json")), &report))
	for _, registrant := range report.Registrants {
		r.Keys = append(r.Keys, registrant.Key)
		if registrant.Status&1 != 0 {
			r.Holder = registrant.Key
		}
	}
	return r
}
