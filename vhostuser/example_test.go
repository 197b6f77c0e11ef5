package vhostuser_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/iodisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// This serves a read-only disk for a moment. QEMU attaches it with
//
//	-chardev socket,id=disk,path=SOCKET -device vhost-user-blk-pci,chardev=disk
//
// Packages iodisk and nvmedisk make devices, and package block says how to write one.
func Example() {
	image := bytes.NewReader(make([]byte, 1<<20))
	disk, err := iodisk.NewReadOnly(image, iodisk.Options{Identity: "zeroes", Size: image.Size()})
	if err != nil {
		log.Fatal(err)
	}
	defer disk.Close()

	server, err := vhostuser.NewServer(disk, vhostuser.Options{Serial: "zeroes"})
	if err != nil {
		log.Fatal(err)
	}
	socket := filepath.Join(os.TempDir(), fmt.Sprint("zeroes-", os.Getpid(), ".sock"))
	listener, err := vhostuser.Listen(socket, vhostuser.ListenOptions{})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := context.WithTimeout(context.Background(), 10*time.Millisecond) // or signal.NotifyContext
	defer stop()
	if err := server.Serve(ctx, listener); err != nil {
		log.Fatal(err)
	}
	fmt.Println(server.Stats().State)
	// Output: waiting
}
