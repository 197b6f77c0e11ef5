package nvme

import (
	"testing"

	"go.uber.org/zap"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// fullConn refuses every command, and completes those that the test says.
type fullConn struct {
	Conn
	done []Completion
}

func (*fullConn) Limits() Limits       { return Limits{Size: 9} }
func (*fullConn) Submit(*Command) bool { return false }
func (*fullConn) Arm() bool            { return true }

func (c *fullConn) Poll(done []Completion) (int, error) {
	n := copy(done, c.done)
	c.done = nil
	return n, nil
}

func shareBetweenTwo(t *testing.T, conn Conn) (first, second Conn) {
	c := &controller{path: &path{log: zap.NewNop()}}
	c.ioQueues = []*ioQueue{newIOQueue(c, conn, 0, conn.Limits().Size-1)}
	if err := c.shareQueues(2); err != nil {
		t.Fatal(err)
	}
	return c.ioQueues[0].conn, c.ioQueues[1].conn
}

// With no command of its own open, nothing would ever wake it.
func TestARefusedWorkerDoesNotSleepAfterAnotherHasMadeRoom(t *testing.T) {
	for name, done := range map[string][]Completion{
		"by a completion":  {{Entry: spec.NewCQE(0, spec.StatusOK, 0)}},
		"by an ended send": nil,
	} {
		other, refused := shareBetweenTwo(t, &fullConn{done: done})
		refused.Submit(new(Command))
		if _, _ = other.Poll(make([]Completion, 1)); refused.Arm() {
			t.Errorf("%s: it sleeps", name)
		}
	}
}

func TestWorkersThatAreBothRefusedSleep(t *testing.T) {
	first, second := shareBetweenTwo(t, new(fullConn))
	first.Submit(new(Command))
	second.Submit(new(Command))
	if _, _ = first.Poll(nil); !second.Arm() {
		t.Error("they keep each other awake")
	}
}
