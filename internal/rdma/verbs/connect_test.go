//go:build e2e

package verbs

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/test/rig"
)

// connectToTarget opens an admin queue on the kernel's target, and sends no command.
func connectToTarget(t *testing.T, address string, lost func(error)) (Connection, *device) {
	t.Helper()
	rig.RequireLab(t)
	if rig.Provider() != rig.SoftRoCE {
		t.Skip("iWARP has no RNR timer and no GIDs, and siw reports no overrun")
	}
	port := rig.NewTarget(t, rig.NamespaceOptions{}).AddPort(rig.RDMA, address)
	e, dev := openOnTheWay(t, address, uint16(port.Service))
	private := make([]byte, 32)
	binary.LittleEndian.PutUint16(private[4:], 32)
	binary.LittleEndian.PutUint16(private[6:], 31)
	c, err := e.Connect(t.Context(), dev, QueueSize{Sends: 4, Receives: 1, SGEs: 1}, private, lost)
	labCheck(t, err)
	return c, dev
}

func TestLabConnectionHasAShortRNRTimer(t *testing.T) {
	c, _ := connectToTarget(t, rig.IPv4, func(error) {})
	const askForTimer, micros640 = 1 << 15, 12 // IBV_QP_MIN_RNR_TIMER, and its code for 0.64 ms
	attr, err := c.QueuePair.(*queuePair).query(askForTimer)
	if err != nil || attr.min_rnr_timer != micros640 {
		t.Errorf("ibv_query_qp shows the code %d: %v", attr.min_rnr_timer, err)
	}
}

func TestLabPathNamesTheSourceGID(t *testing.T) {
	for _, address := range []string{"192.0.2.7", "2001:db8::7"} {
		t.Run(address, func(t *testing.T) {
			rig.RequireLab(t)
			add := []string{"address", "add", address, "dev", "fabric0"}
			if strings.Contains(address, ":") {
				add = append(add, "nodad")
			}
			rig.Run(t, "ip", add...)
			t.Cleanup(func() { rig.Run(t, "ip", "address", "del", address, "dev", "fabric0") })
			c, dev := connectToTarget(t, address, func(error) {})
			ports, err := dev.Ports()
			labCheck(t, err)
			i := slices.IndexFunc(ports[0].GIDs, func(g GID) bool { return g.Index == c.Path.GIDIndex })
			if i < 0 || ports[0].GIDs[i].Value.Unmap() != netip.MustParseAddr(address) || c.Path.MTU != 4096 {
				t.Errorf("the path is %+v, and the table %+v", c.Path, ports[0].GIDs)
			}
		})
	}
}

// No completion tells of an overrun, since there is no room for one.
func TestLabOverrunOfACompletionQueueEndsItsConnection(t *testing.T) {
	lost := make(chan error, 1)
	c, _ := connectToTarget(t, rig.IPv4, func(err error) {
		select {
		case lost <- err:
		default:
		}
	})
	for deadline := time.After(rig.Patience); ; {
		_ = c.QueuePair.Post(nil, []SendWR{{Op: OpWrite, Flags: Signaled}}) // It fails while the send queue is full.
		select {
		case err := <-lost:
			if !errors.As(err, new(QueueError)) || !strings.Contains(err.Error(), "overrun") {
				t.Errorf("got %v", err)
			}
			return
		case <-deadline:
			t.Fatal("nothing was reported")
		case <-time.After(5 * time.Millisecond):
		}
	}
}
