package nbd

import (
	"errors"
	"io"
	"net"
	"slices"
	"testing"
)

const greetingSize = 18

var clientFlags = be.AppendUint32(nil, flagFixedNewstyle|flagNoZeroes)

func counted(s string) []byte { return append(be.AppendUint32(nil, uint32(len(s))), s...) }

func option(code uint32, data []byte) []byte {
	return append(be.AppendUint32(be.AppendUint64(nil, magicOption), code), counted(string(data))...)
}

func goOption(name string) []byte { return option(optGo, be.AppendUint16(counted(name), 0)) }

func contextOption(code uint32, name string, queries ...string) []byte {
	data := be.AppendUint32(counted(name), uint32(len(queries)))
	for _, q := range queries {
		data = append(data, counted(q)...)
	}
	return option(code, data)
}

// command's cookie is its offset.
func command(code, flags uint16, offset uint64, length uint32) []byte {
	b := be.AppendUint16(be.AppendUint16(be.AppendUint32(nil, magicRequest), flags), code)
	return be.AppendUint32(be.AppendUint64(be.AppendUint64(b, offset), offset), length)
}

func writeCommand(offset uint64, data []byte) []byte {
	return append(command(cmdWrite, 0, offset, uint32(len(data))), data...)
}

// client sends what real clients do not.
type client struct {
	net.Conn
	t testing.TB
}

func (c *client) send(parts ...[]byte) {
	c.t.Helper()
	if _, err := c.Write(slices.Concat(parts...)); err != nil {
		c.t.Fatalf("sending: %v", err)
	}
}

func (c *client) receive(n int) []byte {
	c.t.Helper()
	b := make([]byte, n)
	if _, err := io.ReadFull(c, b); err != nil {
		c.t.Fatalf("receiving %d bytes: %v", n, err)
	}
	return b
}

func (c *client) wantClosed() {
	c.t.Helper()
	if n, err := c.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		c.t.Fatalf("got %d bytes and %v, want a closed connection", n, err)
	}
}

func (c *client) greet() *client {
	c.t.Helper()
	c.receive(greetingSize)
	c.send(clientFlags)
	return c
}

// ask returns the type of an option's final reply, and the data of all its replies.
func (c *client) ask(option []byte) (final uint32, data []string) {
	c.t.Helper()
	c.send(option)
	for {
		header := c.receive(20)
		final, body := be.Uint32(header[12:]), c.receive(int(be.Uint32(header[16:])))
		if final == repAck {
			return final, data
		}
		if data = append(data, string(body)); final>>31 == 1 {
			return final, data
		}
	}
}

func (c *client) agree(options ...[]byte) *client {
	c.t.Helper()
	for _, o := range options {
		if final, data := c.ask(o); final != repAck {
			c.t.Fatalf("an option was refused with %#x: %q", final, data)
		}
	}
	return c
}

func (c *client) openSimple() *client { return c.greet().agree(goOption("")) }

func (c *client) openStructured(contexts ...string) *client {
	return c.greet().agree(option(optStructuredReply, nil), contextOption(optSetMetaContext, "", contexts...), goOption(""))
}

type reply struct {
	cookie  uint64
	code    errno
	done    bool
	payload []byte // of a chunk; of an error chunk, the message
}

// reply receives a chunk, or the header of a simple reply.
func (c *client) reply() reply {
	c.t.Helper()
	header := c.receive(16)
	r := reply{cookie: be.Uint64(header[8:])}
	switch magic := be.Uint32(header); magic {
	case magicSimpleReply:
		r.code, r.done = errno(be.Uint32(header[4:])), true
	case magicStructuredReply:
		r.done, r.payload = be.Uint16(header[4:]) == replyFlagDone, c.receive(int(be.Uint32(c.receive(4))))
		if be.Uint16(header[6:]) == replyTypeError {
			r.code, r.payload = errno(be.Uint32(r.payload)), r.payload[6:]
		}
	default:
		c.t.Fatalf("a reply has the magic %#x", magic)
	}
	return r
}

// do returns the last chunk of a request's reply.
func (c *client) do(request []byte) reply {
	c.t.Helper()
	c.send(request)
	for {
		if r := c.reply(); r.done {
			return r
		}
	}
}
