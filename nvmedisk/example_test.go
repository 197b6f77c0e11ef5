package nvmedisk_test

import (
	"context"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvmedisk"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/vhostuser"
)

// This serves a volume until it is interrupted. DISK_URLS has a URL for each path,
// such as nvme+rdma://192.0.2.1/nqn.2026-01.com.example:vm1.
func Example() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	urls := strings.Fields(os.Getenv("DISK_URLS"))
	disk, err := nvmedisk.Open(ctx, urls, "disk.state", nvmedisk.Options{})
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
