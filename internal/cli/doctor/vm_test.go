package doctor

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

func TestVMNamesEachMistakeAndNoOther(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "disk.sock")
	if err := os.WriteFile(socket, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	type world struct {
		qemu.Facts
		backend qemu.Backend
		err     error
	}
	for name, c := range map[string]struct {
		change func(*world)
		want   []string
	}{
		"none":              {func(*world) {}, nil},
		"private memory":    {func(w *world) { w.Unshared = []string{"pc.ram"} }, []string{"failure shared memory"}},
		"old QEMU":          {func(w *world) { w.Version = qemu.Version{Major: 8, Minor: 2} }, []string{"warning QEMU version"}},
		"no reconnect":      {func(w *world) { w.Disks[0].Reconnect = qemu.No }, []string{"warning reconnect"}},
		"dropped reconnect": {func(w *world) { w.Disks[0].Dropped = true }, []string{"warning reconnect"}},
		"hidden reconnect":  {func(w *world) { w.Disks[0].Reconnect = qemu.Unknown }, []string{"info reconnect"}},
		"closed socket":     {func(w *world) { w.User.UID++ }, []string{"failure socket access"}},
		"4K boot disk":      {func(w *world) { w.backend.BlockSize = 4096 }, []string{"failure block size"}},
		"4K data disk":      {func(w *world) { w.backend.BlockSize, w.Disks[0].Boot = 4096, false }, []string{"info block size"}},
		"4K under UEFI":     {func(w *world) { w.backend.BlockSize, w.SeaBIOS = 4096, false }, nil},
		"taken by another":  {func(w *world) { w.backend.PeerPID++ }, []string{"failure sidecar"}},
		"taken while off":   {func(w *world) { w.Running = false }, []string{"failure sidecar"}},
		"free while off":    {func(w *world) { w.Running, w.backend.Busy = false, false }, nil},
		"connection lost":   {func(w *world) { w.backend.Busy = false }, []string{"failure sidecar"}},
		"no sidecar":        {func(w *world) { w.err = &qemu.NoBackendError{Socket: socket} }, []string{"failure sidecar"}},
		"new disk is free":  {func(w *world) { w.Disks, w.backend.Busy = nil, false }, nil},
		"new disk is taken": {func(w *world) { w.Disks = nil }, []string{"failure sidecar"}},
	} {
		t.Run(name, func(t *testing.T) {
			w := world{
				Facts: qemu.Facts{
					Name: "vm", Running: true, PID: 7, SeaBIOS: true, Version: qemu.Version{Major: 10},
					User:  &qemu.User{UID: uint32(os.Geteuid())},
					Disks: []qemu.Attached{{Name: "vda", Socket: socket, Reconnect: qemu.Yes, Boot: true}},
				},
				backend: qemu.Backend{Socket: socket, Busy: true, PeerPID: 7, BlockSize: 512},
			}
			c.change(&w)
			var got []string
			for _, f := range VM(t.Context(), w.Facts, []string{socket}, func(context.Context, string) (qemu.Backend, error) { return w.backend, w.err }) {
				if f.Level != OK {
					got = append(got, string(f.Level)+" "+f.Name)
				}
				if (f.Level == Failure || f.Level == Warning) && strings.TrimSpace(f.Cure) == "" {
					t.Errorf("%+v has no cure", f)
				}
			}
			if !slices.Equal(got, c.want) {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}
