package faketarget

import (
	"cmp"

	spec "github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/nvmespec"
)

// Call is a command that a [Server] has received. Its methods suit any goroutine.
type Call struct {
	Entry    spec.SQE
	Data     []byte // from the host, or for it once executed
	Listener *Listener
	Queue    uint16 // 0 for the admin queue, and before Connect

	connection *connection
}

// IsIO tells whether this is the given I/O command.
func (c *Call) IsIO(opcode uint8) bool { return c.Queue != 0 && c.Entry.Opcode() == opcode }

// IsAdmin tells whether this is the given admin command.
func (c *Call) IsAdmin(opcode uint8) bool { return c.Queue == 0 && c.Entry.Opcode() == opcode }

// toHost reads the direction from the opcode's low bits.
func (c *Call) toHost() bool {
	if c.Entry.Opcode() == spec.OpFabrics {
		return c.Entry.FabricsType()&1 == 0
	}
	return c.Entry.Opcode()&1 == 0
}

// Finish executes and answers the command.
func (c *Call) Finish() {
	if cqe, completed := c.Execute(); completed {
		c.Respond(cqe)
	}
}

// Execute runs the command without answering it.
func (c *Call) Execute() (cqe spec.CQE, completed bool) {
	c.Listener.server.Do(func(*Subsystem) { cqe, completed = c.connection.queue.Execute(&c.Entry, c.Data) })
	return cqe, completed
}

// Fail answers the command without executing it.
func (c *Call) Fail(status spec.Status) {
	c.Listener.server.Do(func(*Subsystem) { c.connection.queue.Forget(&c.Entry) })
	c.Respond(spec.NewCQE(c.Entry.ID(), status, 0))
}

// Respond sends Data, if the host is due any, and the completion.
func (c *Call) Respond(cqe spec.CQE) {
	if !c.toHost() || cqe.Status() != spec.StatusOK || len(c.Data) == 0 {
		c.Send(c.ResponsePDU(cqe))
		return
	}
	framing := c.Listener.server.framing
	var pdus []byte
	for at, step := 0, cmp.Or(framing.C2HBytes, len(c.Data)); at < len(c.Data); at += step {
		var flags uint8
		if at+step >= len(c.Data) {
			flags = Last | bit(framing.NoResponse, 3)
		}
		pdus = append(pdus, c.DataPDU(flags, at, c.Data[at:min(at+step, len(c.Data))])...)
	}
	if !framing.NoResponse {
		pdus = append(pdus, c.ResponsePDU(cqe)...)
	}
	c.Send(pdus)
}

// Flags of a data PDU.
const (
	Last    = 1 << 2
	Success = 1 << 3
)

// DataPDU builds a C2HData PDU for the command, whether or not it makes sense.
func (c *Call) DataPDU(flags uint8, offset int, data []byte) []byte {
	return c.connection.pdu(pduC2HData, flags, transferFields(c.Entry.ID(), 0, offset, len(data)), data)
}

// R2TPDU builds a request for the command's data.
func (c *Call) R2TPDU(offset, length int) []byte {
	return c.connection.pdu(pduR2T, 0, transferFields(c.Entry.ID(), ^c.Entry.ID(), offset, length), nil)
}

// ResponsePDU builds a response capsule.
func (c *Call) ResponsePDU(cqe spec.CQE) []byte { return c.connection.responsePDU(cqe) }

// Send writes any bytes to the command's connection, if it is still there.
func (c *Call) Send(raw []byte) { c.connection.send(raw) }
