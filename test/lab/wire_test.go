//go:build e2e

package lab

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/frontend"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

const wirePage = 4096

func wireCheck(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wireCommand is a read or write as the target received it.
type wireCommand struct{ opcode, lba, address, length uint64 }

// traceWire returns the reads and writes that reach the kernel's target during
// f. A probe at the target's entry copies them from the command capsule, so
// the sidecar has no part in this account.
func traceWire(t *testing.T, f func()) (commands []wireCommand) {
	t.Helper()
	const dir = "/sys/kernel/tracing/"
	set := func(file, text string) { wireCheck(t, os.WriteFile(dir+file, []byte(text), 0)) }
	// The first member of the request points to the command.
	set("kprobe_events", "p:wire nvmet_req_init opcode=+0(+0($arg1)):u8 nsid=+4(+0($arg1)):u32 "+
		"lba=+40(+0($arg1)):u64 address=+24(+0($arg1)):u64 length=+32(+0($arg1)):b24@0/32")
	defer set("kprobe_events", "")
	set("trace", "")
	set("events/kprobes/wire/enable", "1")
	defer set("events/kprobes/wire/enable", "0")
	f()
	trace, err := os.ReadFile(dir + "trace")
	wireCheck(t, err)
	for line := range strings.Lines(string(trace)) {
		var c wireCommand
		_, fields, _ := strings.Cut(line, " opcode=")
		_, err := fmt.Sscanf(fields, "%d nsid=1 lba=%d address=%d length=%d", &c.opcode, &c.lba, &c.address, &c.length)
		if err == nil && (c.opcode == 1 || c.opcode == 2) {
			commands = append(commands, c)
		}
	}
	return commands
}

// filePlace is a byte of a file.
type filePlace struct{ inode, offset uint64 }

// wirePlace says which byte of which file a process has mapped at an address.
func wirePlace(maps string, address uint64) filePlace {
	for line := range strings.Lines(maps) {
		var start, end, offset, inode uint64
		var access, device string
		_, err := fmt.Sscanf(line, "%x-%x %s %x %s %d", &start, &end, &access, &offset, &device, &inode)
		if err == nil && start <= address && address < end && strings.HasSuffix(access, "s") {
			return filePlace{inode, offset + address - start}
		}
	}
	return filePlace{}
}

// guestPlace says where in the VM's memory files a guest address is.
func guestPlace(t *testing.T, memory *frontend.Memory, address uint64) filePlace {
	for _, r := range memory.Regions() {
		if address-r.Addr < uint64(len(r.Data)) {
			var stat unix.Stat_t
			wireCheck(t, unix.Fstat(r.FD, &stat))
			return filePlace{stat.Ino, r.FileOffset + address - r.Addr}
		}
	}
	t.Fatalf("%#x is outside guest memory", address)
	return filePlace{}
}

// countWirePages writes and reads contiguous and scattered pages. It returns
// how many pages the commands named, and how many of those addresses were the
// very guest page that the request gave for that block.
func countWirePages(t *testing.T, flags ...string) (sidecar *rig.Sidecar, named, inGuest int) {
	subsystem := rig.NewSubsystem(t)
	store := subsystem.AddNamespace(rig.NamespaceOptions{BlockSize: wirePage})
	// With no room in the capsule, small writes show an address too.
	url := subsystem.AddPort(rig.RDMA, rig.IPv4, rig.InlineSize(0)).URL()
	sidecar = rig.StartSidecar(t, append(flags, "--target", url)...)
	vm, err := frontend.Dial(sidecar.Socket, frontend.Options{Memory: frontend.MemoryOptions{Size: 8 << 20, Regions: 2}})
	wireCheck(t, err)
	defer vm.Close()
	memory := vm.Memory()

	// The run of 32 pages crosses from one region to the other.
	border := memory.Regions()[1].Addr
	buffers := []frontend.Buffer{memory.At(border-16*wirePage, 32*wirePage)}
	for i := range uint64(32) {
		buffers = append(buffers, memory.At(border+(200-3*i)*wirePage, wirePage))
	}
	var pages []frontend.Buffer
	for _, b := range buffers {
		for i := 0; i < len(b.Data); i += wirePage {
			pages = append(pages, b.Slice(i, wirePage))
		}
	}
	size := int64(len(pages)) * wirePage
	for i, page := range pages {
		copy(page.Data, workload.Pattern(1, int64(i)*wirePage, wirePage))
	}
	commands := traceWire(t, func() {
		wireCheck(t, vm.Queue(0).Do(&frontend.Request{Type: frontend.TypeWrite, Buffers: buffers}))
		wireCheck(t, workload.CheckPattern(store.Read(0, size), 1, 0))
		store.Write(0, workload.Pattern(2, 0, size))
		wireCheck(t, vm.Queue(0).Do(&frontend.Request{Type: frontend.TypeRead, Buffers: buffers}))
	})
	for i, page := range pages {
		if !bytes.Equal(page.Data, store.Read(int64(i)*wirePage, wirePage)) {
			t.Fatalf("page %d of the read is not the backing store's", i)
		}
	}

	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", sidecar.PID()))
	wireCheck(t, err)
	for _, c := range commands {
		for i := range c.length / wirePage {
			named++
			if wirePlace(string(maps), c.address+i*wirePage) == guestPlace(t, memory, pages[c.lba+i].Addr) {
				inGuest++
			}
		}
	}
	if named != 2*len(pages) {
		t.Fatalf("the commands name %d pages, not %d: %v", named, 2*len(pages), commands)
	}
	return sidecar, named, inGuest
}

func TestAddressesOnTheWireAreGuestMemory(t *testing.T) {
	for _, protect := range []string{"window", "region"} {
		t.Run(protect, func(t *testing.T) {
			sidecar, named, inGuest := countWirePages(t, "--copy", "avoid", "--protect", protect)
			if inGuest != named {
				t.Errorf("%d of %d addresses are the guest's own pages", inGuest, named)
			}
			wantAllZeroCopy(t, sidecar, int64(named)*wirePage)
		})
	}
	t.Run("not when copying", func(t *testing.T) {
		sidecar, named, inGuest := countWirePages(t, "--copy", "always")
		if status := sidecar.Status(); inGuest != 0 || status.Number("bytes_zero_copy") != 0 || status.Number("bytes_copied") != int64(named)*wirePage {
			t.Errorf("%d of %d addresses are the guest's own pages: %s", inGuest, named, status)
		}
	})
}
