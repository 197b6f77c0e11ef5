package rig

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

const spdkService = 4430

// oneSPDK makes tests take turns, since the target polls on a whole CPU.
var oneSPDK sync.Mutex

type object = map[string]any

// SPDKOptions describe the namespace of SPDK's target.
type SPDKOptions struct {
	Size      int64
	BlockSize int  // 512, or 4096.
	Stallable bool // Gives the store a StallingDisk.
	RAMDisk   bool // SPDK's own in place of a Store. Only this one takes discards.
	ANA       bool // Each listener reports an ANA state.
	// MaxNamespaces sizes the subsystem, and so the bound that it gives for its ANA log.
	MaxNamespaces int
}

// SPDK is SPDK's target with one namespace, on the lab's IPv4 address over both
// transports, where it also serves discovery. Its reservations persist.
type SPDK struct {
	*Store
	NQN, UUID string

	t       testing.TB
	program string
	config  string
	process *Process
}

// StartSPDK starts the build that VBR_SPDK_DIR names, and skips the test if there
// is none.
func StartSPDK(t testing.TB, o SPDKOptions) *SPDK {
	t.Helper()
	RequireLab(t)
	build := os.Getenv("VBR_SPDK_DIR")
	if build == "" {
		t.Skip("set VBR_SPDK_DIR to a build of SPDK")
	}
	oneSPDK.Lock()
	t.Cleanup(oneSPDK.Unlock)
	HugePages(t, 768<<20)
	dir := Dir(t)
	s := &SPDK{
		Store: &Store{t: t}, NQN: fmt.Sprint("nqn.2026-01.test.lab:spdk", nextID()), UUID: uuid.NewString(),
		t: t, program: filepath.Join(build, "build/bin/nvmf_tgt"), config: dir + "/spdk.json",
	}
	// Debian 13 renamed this library, and a build from another system knows the old name.
	must(t, os.Symlink("/usr/lib/x86_64-linux-gnu/libaio.so.1t64", dir+"/libaio.so.1"))
	t.Cleanup(s.close)
	o.BlockSize = cmp.Or(o.BlockSize, 512)
	if !o.RAMDisk {
		s.open(dir+"/namespace", NamespaceOptions{Size: o.Size, BlockSize: o.BlockSize, Stallable: o.Stallable})
	}
	s.writeConfig(o, dir+"/reservations.json")
	s.Rebuild()
	t.Cleanup(s.endStalls)
	return s
}

// writeConfig uses an AIO device on the store. SPDK's delay device could not
// replace a StallingDisk: it writes at once, and delays only the completion.
func (s *SPDK) writeConfig(o SPDKOptions, reservations string) {
	s.t.Helper()
	call := func(method string, params object) object { return object{"method": method, "params": params} }
	nvmf := []object{
		call("nvmf_create_subsystem", object{"nqn": s.NQN, "allow_any_host": true, "ana_reporting": o.ANA, "max_namespaces": o.MaxNamespaces}),
		call("nvmf_subsystem_add_ns", object{"nqn": s.NQN, "namespace": object{"bdev_name": "disk", "ptpl_file": reservations}}),
	}
	for _, transport := range []Transport{RDMA, TCP} {
		nvmf = append(nvmf,
			call("nvmf_create_transport", object{"trtype": transport, "max_srq_depth": 512, "iobuf_small_cache_size": 256, "iobuf_large_cache_size": 32}),
			call("nvmf_subsystem_add_listener", spdkListener(s.NQN, transport)),
			call("nvmf_subsystem_add_listener", spdkListener(nvmespec.DiscoveryNQN, transport)))
	}
	disk := call("bdev_aio_create", object{"name": "disk", "filename": s.device, "block_size": o.BlockSize, "uuid": s.UUID})
	if o.RAMDisk {
		disk = call("bdev_malloc_create", object{"name": "disk", "num_blocks": o.Size / int64(o.BlockSize), "block_size": o.BlockSize, "uuid": s.UUID})
	}
	config, err := json.Marshal(object{"subsystems": []object{
		{"subsystem": "bdev", "config": []object{disk}},
		{"subsystem": "nvmf", "config": nvmf},
	}})
	must(s.t, err)
	must(s.t, os.WriteFile(s.config, config, 0o600))
}

// Destroy kills the target. The store and the reservations stay.
func (s *SPDK) Destroy() {
	s.t.Helper()
	s.process.Kill()
}

// Rebuild undoes Destroy.
func (s *SPDK) Rebuild() {
	s.t.Helper()
	cmd := exec.Command(s.program, "--json", s.config, "-r", s.config+".rpc", "-m", "[1]", "-s", "640",
		"--no-pci", "--huge-unlink", "--num-trace-entries", "0")
	cmd.Env = append(os.Environ(), "OPENSSL_CONF="+os.DevNull) // SPDK insists on a file, and the lab has none.
	cmd.Env = append(cmd.Env, "LD_LIBRARY_PATH="+filepath.Dir(s.config))
	s.process = start(s.t, "SPDK", cmd)
	s.process.WaitLog("NVMe/TCP Target Listening")
}

// URL returns the sidecar's --target, with no namespace ID.
func (s *SPDK) URL(transport Transport) string {
	return fmt.Sprintf("nvme+%s://%s:%d/%s", transport, IPv4, spdkService, s.NQN)
}

func spdkListener(nqn string, transport Transport) object {
	return object{"nqn": nqn, "listen_address": object{"trtype": transport, "adrfam": "ipv4", "traddr": IPv4, "trsvcid": fmt.Sprint(spdkService)}}
}

// SetANA sets a listener's state: optimized, non_optimized or inaccessible.
func (s *SPDK) SetANA(transport Transport, state string) {
	s.t.Helper()
	params := spdkListener(s.NQN, transport)
	params["ana_state"] = state
	s.call("nvmf_subsystem_listener_set_ana_state", params)
}

// RemoveListener takes the subsystem off a transport, and drops its controllers there.
func (s *SPDK) RemoveListener(transport Transport) {
	s.t.Helper()
	s.call("nvmf_subsystem_remove_listener", spdkListener(s.NQN, transport))
}

// AddListener undoes RemoveListener.
func (s *SPDK) AddListener(transport Transport) {
	s.t.Helper()
	s.call("nvmf_subsystem_add_listener", spdkListener(s.NQN, transport))
}

// call makes one JSON-RPC call. The socket opens once the configuration is loaded.
func (s *SPDK) call(method string, params object) {
	s.t.Helper()
	Eventually(s.t, "SPDK's RPC socket", func() bool { return Listening(s.config + ".rpc") })
	conn, err := net.Dial("unix", s.config+".rpc")
	must(s.t, err)
	defer conn.Close()
	must(s.t, conn.SetDeadline(time.Now().Add(Patience)))
	must(s.t, json.NewEncoder(conn).Encode(object{"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
	var reply struct{ Error *struct{ Message string } }
	if must(s.t, json.NewDecoder(conn).Decode(&reply)); reply.Error != nil {
		s.t.Fatalf("%s: %s", method, reply.Error.Message)
	}
}
