package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

const (
	trusting = "--fua trust"
	flushNQN = "nqn.2026-01.test:flush"
)

// flush shows what it costs to flush before acknowledging, as the sidecar does on
// SPDK's target. That runs natively, over TCP on loopback.
func (s *session) flush() error {
	if s.spdk == "" {
		return nil
	}
	for _, disk := range []string{"RAM", "file"} {
		url, err := s.spdkTarget(disk == "file")
		if err != nil {
			return err
		}
		first := s.sidecar(ours, s.program(product), url+"/1")
		second := s.sidecar(trusting, s.program(product), url+"/2", "--fua", "trust")
		for _, depth := range []int{1, 32} {
			if err := s.row(fmt.Sprintf("%s, depth %d", disk, depth), underLoad, s.load(depth, writes), first, second); err != nil {
				return err
			}
		}
		s.stopAll()
	}
	return nil
}

// spdkTarget starts one with two namespaces, and returns its subsystem's URL.
func (s *session) spdkTarget(files bool) (url string, err error) {
	const size = 32 * units.MiB
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	address, port, _ := net.SplitHostPort(listener.Addr().String())
	if err := listener.Close(); err != nil {
		return "", err
	}
	type object = map[string]any
	b := s.newBackend("SPDK's target")
	var disks []call
	nvmf := []call{
		{"nvmf_create_transport", object{"trtype": "tcp", "iobuf_small_cache_size": 256, "iobuf_large_cache_size": 32}},
		{"nvmf_create_subsystem", object{"nqn": flushNQN, "allow_any_host": true}},
	}
	for i := range 2 {
		name := fmt.Sprint("disk", i)
		disk := call{"bdev_malloc_create", object{"name": name, "num_blocks": size / 4096, "block_size": 4096}}
		if files {
			disk = call{"bdev_aio_create", object{"name": name, "filename": b.socket + name, "block_size": 4096}}
			err = cmp.Or(err, os.WriteFile(b.socket+name, make([]byte, size), 0o600))
		}
		disks, nvmf = append(disks, disk), append(nvmf, call{"nvmf_subsystem_add_ns", object{"nqn": flushNQN, "namespace": object{"bdev_name": name}}})
	}
	nvmf = append(nvmf, call{"nvmf_subsystem_add_listener", object{
		"nqn": flushNQN, "listen_address": object{"trtype": "tcp", "adrfam": "ipv4", "traddr": address, "trsvcid": port},
	}})
	config, _ := json.Marshal(object{"subsystems": []object{{"subsystem": "bdev", "config": disks}, {"subsystem": "nvmf", "config": nvmf}}})
	b.argv = []string{
		filepath.Join(s.spdk, "build/bin/nvmf_tgt"), "--json", b.socket + ".json", "-r", b.socket,
		"-m", "[1]", "-s", strconv.Itoa(2 * spdkMiB), "--no-pci", "--no-huge", "--disable-cpumask-locks", "--num-trace-entries", "0",
	}
	if err := cmp.Or(err, os.WriteFile(b.socket+".json", config, 0o600)); err != nil {
		return "", err
	}
	if err = s.wake(b); err == nil {
		err = s.until(b.name, func() (bool, error) {
			conn, err := net.Dial("tcp", listener.Addr().String())
			return err == nil && conn.Close() == nil, nil
		})
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", b.name, err, b.logTail())
	}
	return fmt.Sprintf("nvme+tcp://%v/%s", listener.Addr(), flushNQN), nil
}
