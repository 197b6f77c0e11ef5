package nbd

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"time"
)

const (
	handshakeTimeout = 30 * time.Second
	maxOptionLength  = 64 << 10
	// A client that lists the exports sends several options for each.
	maxOptions          = 64
	maxOptionsPerExport = 8

	minPreferredBlockSize = 4096
)

var errAborted = errors.New("the client ended the handshake")

// agreement is the outcome of a handshake.
type agreement struct {
	export     *Export
	structured bool
	contexts   []metaContext // a context's ID is its index
}

type handshake struct {
	agreement
	server      *Server
	in          io.Reader
	out         *bufio.Writer // keeps its first error for Flush
	noZeroes    bool
	option      uint32  // the one being answered
	contextsFor *Export // the export that the contexts were selected on
}

// negotiate runs the fixed-newstyle handshake until the client has chosen an export.
func negotiate(s *Server, socket net.Conn, in io.Reader) (agreement, error) {
	if err := socket.SetDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return agreement{}, err
	}
	h := handshake{server: s, in: in, out: bufio.NewWriter(socket)}
	if err := h.run(); err != nil {
		return agreement{}, fmt.Errorf("handshake: %w", err)
	}
	if h.contextsFor != h.export {
		h.contexts = nil
	}
	return h.agreement, socket.SetDeadline(time.Time{})
}

func (h *handshake) run() error {
	if err := h.greet(); err != nil {
		return err
	}
	limit := maxOptions + maxOptionsPerExport*len(h.server.Exports)
	for range limit {
		err := h.serveOption()
		if flushErr := h.out.Flush(); err == nil {
			err = flushErr
		}
		if err != nil || h.export != nil {
			return err
		}
	}
	return fmt.Errorf("the client sent %d options without choosing an export", limit)
}

func (h *handshake) greet() error {
	const supported = flagFixedNewstyle | flagNoZeroes
	b := be.AppendUint64(nil, magicInit)
	b = be.AppendUint64(b, magicOption)
	h.write(be.AppendUint16(b, supported))
	if err := h.out.Flush(); err != nil {
		return err
	}
	if _, err := io.ReadFull(h.in, b[:4]); err != nil {
		return err
	}
	flags := be.Uint32(b)
	if flags&^supported != 0 {
		return fmt.Errorf("unknown client flags %#x; the client must speak newstyle NBD", flags)
	}
	h.noZeroes = flags&flagNoZeroes != 0
	return nil
}

func (h *handshake) serveOption() error {
	data, err := h.receiveOption()
	if err != nil {
		return err
	}
	switch h.option {
	case optExportName:
		return h.exportName(string(data))
	case optAbort:
		h.reply(repAck, nil)
		return errAborted
	case optList:
		h.list(data)
	case optInfo, optGo:
		h.info(data)
	case optStructuredReply:
		h.structuredReply(data)
	case optListMetaContext, optSetMetaContext:
		h.metaContext(data)
	case optStartTLS:
		h.refuse(repErrUnsup, "this server has no TLS; connect without it")
	default: // extended headers among them
		h.refuse(repErrUnsup, fmt.Sprintf("option %d is not supported", h.option))
	}
	return nil
}

func (h *handshake) receiveOption() ([]byte, error) {
	var header [optionHeaderSize]byte
	if _, err := io.ReadFull(h.in, header[:]); err != nil {
		return nil, err
	}
	if magic := be.Uint64(header[:]); magic != magicOption {
		return nil, fmt.Errorf("an option has the magic %#x", magic)
	}
	h.option = be.Uint32(header[8:])
	length := be.Uint32(header[12:])
	if length > maxOptionLength {
		err := fmt.Errorf("option %d has %d bytes; the limit is %d", h.option, length, maxOptionLength)
		if h.option != optExportName {
			h.refuse(repErrTooBig, err.Error())
		}
		return nil, err
	}
	data := make([]byte, length)
	_, err := io.ReadFull(h.in, data)
	return data, err
}

// exportName serves the old way to choose an export, which has no error reply.
func (h *handshake) exportName(name string) error {
	export, err := h.server.findExport(name)
	if err != nil {
		return err
	}
	h.write(appendSizeAndFlags(nil, export))
	if !h.noZeroes {
		h.write(make([]byte, exportNamePadding))
	}
	h.export = export
	return nil
}

func (h *handshake) list(data []byte) {
	if len(data) != 0 {
		h.refuseMalformed()
		return
	}
	for _, export := range h.server.Exports {
		h.reply(repServer, append(be.AppendUint32(nil, uint32(len(export.Name))), export.Name...))
	}
	h.reply(repAck, nil)
}

func (h *handshake) info(data []byte) {
	d := decoder{data: data}
	name, wantsName := d.string(), false
	for n := d.uint16(); n > 0 && !d.truncated; n-- {
		if d.uint16() == infoName {
			wantsName = true
		}
	}
	export := h.requestedExport(&d, name)
	if export == nil {
		return
	}
	if wantsName {
		h.reply(repInfo, append(be.AppendUint16(nil, infoName), export.Name...))
	}
	sizes := be.AppendUint16(nil, infoBlockSize)
	sizes = be.AppendUint32(sizes, export.minimumBlockSize())
	sizes = be.AppendUint32(sizes, max(export.BlockSize, minPreferredBlockSize))
	h.reply(repInfo, be.AppendUint32(sizes, MaxRequest))
	h.reply(repInfo, appendSizeAndFlags(be.AppendUint16(nil, infoExport), export))
	h.reply(repAck, nil)
	if h.option == optGo {
		h.export = export
	}
}

func appendSizeAndFlags(b []byte, e *Export) []byte {
	return be.AppendUint16(be.AppendUint64(b, e.Size), e.transmissionFlags())
}

func (h *handshake) structuredReply(data []byte) {
	if len(data) != 0 {
		h.refuseMalformed()
		return
	}
	h.structured = true
	h.reply(repAck, nil)
}

func (h *handshake) metaContext(data []byte) {
	listing := h.option == optListMetaContext
	if !listing {
		h.contexts = nil // even if the option fails
		if !h.structured {
			h.refuse(repErrInvalid, "negotiate structured replies before metadata contexts")
			return
		}
	}
	d := decoder{data: data}
	name := d.string()
	var queries []string
	for n := d.uint32(); n > 0 && !d.truncated; n-- {
		queries = append(queries, d.string())
	}
	export := h.requestedExport(&d, name)
	if export == nil {
		return
	}
	contexts := matchContexts(export, queries, listing)
	for id, c := range contexts {
		if listing {
			id = 0
		}
		h.reply(repMetaContext, append(be.AppendUint32(nil, uint32(id)), c.name...))
	}
	h.reply(repAck, nil)
	if !listing {
		h.contexts, h.contextsFor = contexts, export
	}
}

// requestedExport returns the export that a decoded option names, or refuses the option.
func (h *handshake) requestedExport(d *decoder, name string) *Export {
	if !d.complete() {
		h.refuseMalformed()
		return nil
	}
	export, err := h.server.findExport(name)
	if err != nil {
		h.refuse(repErrUnknown, err.Error())
	}
	return export
}

func (h *handshake) refuseMalformed() {
	h.refuse(repErrInvalid, "the option's length does not match its fields")
}

func (h *handshake) refuse(replyType uint32, message string) {
	h.reply(replyType, []byte(wireString(message, maxString)))
}

func (h *handshake) reply(replyType uint32, data []byte) {
	b := be.AppendUint64(nil, magicOptionReply)
	b = be.AppendUint32(b, h.option)
	b = be.AppendUint32(b, replyType)
	b = be.AppendUint32(b, uint32(len(data)))
	h.write(append(b, data...))
}

func (h *handshake) write(b []byte) { _, _ = h.out.Write(b) }
