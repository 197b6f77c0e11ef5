package rig

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"testing"

	"libvirt.org/go/libvirtxml"
)

// The echo guest is a boot sector that copies the second 4 KiB of every disk to the
// third, over and over. It is up seconds after QEMU, where a nested Linux takes minutes.
// It uses the firmware's driver, so it finds a new disk or lets one go only at a reset.
const echoSize = 4096

var echoCode = []byte{
	0x31, 0xc0, //       xor ax, ax
	0x8e, 0xc0, //       mov es, ax
	0x8e, 0xd0, //       mov ss, ax
	0xbc, 0x00, 0x7c, // mov sp, 7C00h
	0xb2, 0x80, //       pass: mov dl, 80h   the first disk
	0xbb, 0x00, 0x80, // disk: mov bx, 8000h the buffer
	0x30, 0xf6, //       xor dh, dh
	0xb9, 0x09, 0x00, // mov cx, 9           sectors count from 1
	0xb8, 0x08, 0x02, // mov ax, 0208h       read 8
	0xcd, 0x13, //       int 13h
	0x72, 0x07, //       jc next
	0xb1, 0x11, //       mov cl, 17
	0xb8, 0x08, 0x03, // mov ax, 0308h       write 8
	0xcd, 0x13, //       int 13h
	0xfe, 0xc2, //       next: inc dl
	0x80, 0xfa, 0x88, // cmp dl, 88h
	0x75, 0xe3, //       jne disk
	0xfb,       //       sti
	0xf4,       //       hlt
	0xeb, 0xdd, //       jmp pass
}

// EchoDomain writes a domain with private memory and no disk to a file, and puts the
// echo guest on the store that is to be its boot disk.
func EchoDomain(t testing.TB, name string, boot *Store) (file string) {
	t.Helper()
	RequireLab(t)
	boot.Write(0, echoCode)
	boot.Write(510, []byte{0x55, 0xaa})

	file = GuestDomain(t, name, "pc", "")
	var domain libvirtxml.Domain
	must(t, domain.Unmarshal(readAttribute(t, file)))
	domain.Memory.Value = 32
	// libvirt asks for a strict boot order, under which the firmware ignores other disks.
	domain.Devices.Emulator = wrapEmulator(t, "/opt/lab/qemu-echo", "-boot strict=off")
	text, err := domain.Marshal()
	must(t, err)
	must(t, os.WriteFile(file, fmt.Appendln(nil, text), 0o644))
	return file
}

// wrapEmulator writes a QEMU for libvirt that takes more arguments, and the clock that
// speeds a nested guest up. Given in the XML, they would taint the domain.
func wrapEmulator(t testing.TB, path string, arguments ...string) string {
	t.Helper()
	extra := strings.Join(append(arguments, nestedClock...), " ")
	script := "#!/bin/sh\n[ \"$1\" != -name ] || set -- \"$@\" " + extra + "\nexec /usr/bin/qemu-system-x86_64 \"$@\"\n"
	must(t, os.WriteFile(path, []byte(script), 0o755))
	return path
}

// WaitEcho gives the echo guest new data on each store, and waits for the copies.
func WaitEcho(t testing.TB, stores ...*Store) {
	t.Helper()
	sent := make([][]byte, len(stores))
	for i, store := range stores {
		sent[i] = make([]byte, echoSize)
		_, _ = rand.Read(sent[i])
		store.Write(echoSize, sent[i])
	}
	for i, store := range stores {
		Eventually(t, fmt.Sprintf("the guest to copy the data on disk %d of %d", i+1, len(stores)), func() bool {
			return bytes.Equal(store.Read(2*echoSize, echoSize), sent[i])
		})
	}
}
