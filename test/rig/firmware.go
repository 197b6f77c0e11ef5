package rig

import (
	"bytes"
	"io"
	"os"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/guestagent/workload"
)

const (
	bootGreeting  = "booted from the disk\r\n"
	bootCopyLBA   = 65
	bootCopyBytes = 17 * 512
)

// BootableImage returns the start of a disk that a BIOS can boot. Its boot
// sector reads the next sectors to an odd address, writes them back elsewhere
// and prints their first line on the serial port.
func BootableImage() []byte {
	image := make([]byte, 512, 512+bootCopyBytes)
	copy(image, []byte{
		0x31, 0xc0, 0x8e, 0xd8, // xor ax,ax; mov ds,ax
		0xbe, 0x40, 0x7c, 0xb4, 0x42, 0xcd, 0x13, // read, as the packet at 7c40 says
		0xbe, 0x50, 0x7c, 0xb8, 0x00, 0x43, 0xcd, 0x13, // write, as the one at 7c50 says
		0xbe, 0x03, 0x80, 0xba, 0xf8, 0x03, // mov si,8003; mov dx,3f8
		0xb9, byte(len(bootGreeting)), 0x00, 0xfc, 0xf3, 0x6e, // mov cx,length; cld; rep outsb
		0xf4, 0xeb, 0xfd, // hlt, for ever
	})
	for offset, lba := range map[int]byte{0x40: 1, 0x50: bootCopyLBA} {
		// A disk address packet: its size, the sectors, the buffer, the first sector.
		copy(image[offset:], []byte{16, 0, bootCopyBytes / 512, 0, 0x03, 0x80, 0, 0, lba})
	}
	copy(image[510:], []byte{0x55, 0xaa})
	image = append(image, workload.Pattern(1, 512, bootCopyBytes)...)
	copy(image[512:], bootGreeting)
	return image
}

// BootFirmware has SeaBIOS boot a disk that starts with BootableImage, and
// checks in store what the boot sector wrote.
func BootFirmware(t testing.TB, q QEMU, socket string, store io.ReaderAt) {
	t.Helper()
	g := StartGuest(t, GuestOptions{QEMU: q, Disks: []string{socket}, DiskOptions: ",bootindex=0", FromDisk: true, Memory: 32 << 20})
	g.WaitLog(bootGreeting)
	g.Kill()
	written := make([]byte, bootCopyBytes)
	_, err := store.ReadAt(written, bootCopyLBA*512)
	must(t, err)
	if !bytes.Equal(written, BootableImage()[512:]) {
		t.Error("the sectors that the boot sector copied differ from their source")
	}
}

// InstallLinux puts the test guest and a boot loader on a raw image.
func InstallLinux(t testing.TB, image string, boot Boot) {
	t.Helper()
	config := Dir(t) + "/syslinux.cfg"
	must(t, os.WriteFile(config, []byte("default /vmlinuz initrd=/initrd "+boot.Append+"\n"), 0o644))
	Run(t, "mformat", "-i", image, "::")
	Run(t, "syslinux", "--install", image)
	Run(t, "mcopy", "-i", image, guestDir(t)+"/vmlinuz", boot.Initrd, config, "::")
}
