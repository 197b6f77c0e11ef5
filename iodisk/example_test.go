package iodisk_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/iodisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// This serves the first MiB of a file until it is interrupted. Anything with ReadAt
// and WriteAt can take the file's place.
func Example() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	store, err := os.OpenFile("disk.raw", os.O_RDWR, 0)
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	disk, err := iodisk.New(store, iodisk.Options{Identity: "vm1-root", Size: 1 << 20})
	if err != nil {
		log.Fatal(err)
	}
	defer disk.Close()

	server, err := vhostuser.NewServer(disk, vhostuser.Options{})
	if err != nil {
		log.Fatal(err)
	}
	listener, err := vhostuser.Listen("disk.sock", vhostuser.ListenOptions{})
	if err != nil {
		log.Fatal(err)
	}
	if err := server.Serve(ctx, listener); err != nil {
		log.Fatal(err)
	}
}

func ExampleNewReadOnly() {
	image := strings.NewReader(strings.Repeat("8 bytes.", 512))
	disk, err := iodisk.NewReadOnly(image, iodisk.Options{Identity: "image-v1", Size: image.Size()})
	if err != nil {
		log.Fatal(err)
	}
	defer disk.Close()

	info := disk.Info()
	fmt.Println(info.Size/uint64(info.BlockSize), "blocks, read-only:", info.ReadOnly)
	// Output: 8 blocks, read-only: true
}
