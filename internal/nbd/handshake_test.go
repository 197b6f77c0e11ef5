package nbd

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func twoExports(t *testing.T) *pipeListener {
	m := newMemory(t, 1<<16, 8)
	a := m.export("a")
	a.Bitmaps = map[string]Bitmap{"x": ranges{}, "y": ranges{}}
	return servePipes(t, &Server{Exports: []Export{a, m.export("b")}})
}

func TestRefusedOptionsLeaveTheHandshakeUsable(t *testing.T) {
	const optExtendedHeaders = 11
	c := twoExports(t).dial(t).greet()
	for _, test := range []struct {
		option  []byte
		want    uint32
		message string
	}{
		{option(optStartTLS, nil), repErrUnsup, "no TLS"},
		{option(optExtendedHeaders, nil), repErrUnsup, "not supported"},
		{option(optList, []byte{0}), repErrInvalid, "length"},
		{option(optStructuredReply, []byte{0}), repErrInvalid, "length"},
		{option(optGo, counted("a")), repErrInvalid, "length"},
		{option(optGo, append(counted("a"), 0, 0, 0)), repErrInvalid, "length"},
		{option(optListMetaContext, be.AppendUint32(counted("a"), 1<<32-1)), repErrInvalid, "length"},
		{contextOption(optSetMetaContext, "a", contextAllocation), repErrInvalid, "structured replies"},
		{goOption("c"), repErrUnknown, `"a", "b"`},
		{goOption(""), repErrUnknown, `"a", "b"`},
	} {
		if got, data := c.ask(test.option); got != test.want || !strings.Contains(data[0], test.message) {
			t.Errorf("option %x: got %#x %q, want %#x %q", test.option, got, data, test.want, test.message)
		}
	}
	c.agree(option(optAbort, nil)).wantClosed()
}

func TestMetaContextQueries(t *testing.T) {
	const base, x, y = contextAllocation, contextBitmap + "x", contextBitmap + "y"
	c := twoExports(t).dial(t).greet().agree(option(optStructuredReply, nil))
	for _, test := range []struct {
		option        uint32
		queries, want []string
	}{
		{optListMetaContext, nil, []string{base, x, y}},
		{optListMetaContext, []string{"base:"}, []string{base}},
		{optListMetaContext, []string{"qemu:"}, []string{x, y}},
		{optListMetaContext, []string{"qemu:dirty-bitmap:"}, []string{x, y}},
		{optListMetaContext, []string{"qemu:dirty", "other:", y}, []string{y}},
		{optSetMetaContext, nil, nil},
		{optSetMetaContext, []string{"base:", "qemu:"}, nil},
		{optSetMetaContext, []string{y, y, base}, []string{base, y}},
	} {
		final, got := c.ask(contextOption(test.option, "a", test.queries...))
		for i := range got {
			got[i] = got[i][4:]
		}
		if final != repAck || !slices.Equal(got, test.want) {
			t.Errorf("option %d with %q: got %#x %q, want %q", test.option, test.queries, final, got, test.want)
		}
	}
}

func TestContextsDoNotCarryOverToAnotherExport(t *testing.T) {
	c := twoExports(t).dial(t).greet()
	c.agree(option(optStructuredReply, nil), contextOption(optSetMetaContext, "a", contextBitmap+"x"), goOption("b"))
	if r := c.do(command(cmdBlockStatus, 0, 0, 512)); r.code != errInvalid {
		t.Errorf("got %+v, want EINVAL", r)
	}
}

func TestExportNameOption(t *testing.T) {
	l := twoExports(t)
	for flags, size := range map[uint32]int{flagFixedNewstyle: 134, flagFixedNewstyle | flagNoZeroes: 10} {
		c := l.dial(t)
		c.receive(greetingSize)
		c.send(be.AppendUint32(nil, flags), option(optExportName, []byte("b")))
		if got := be.Uint64(c.receive(size)); got != 1<<16 {
			t.Errorf("the size is %d", got)
		}
		if r := c.do(command(cmdRead, 0, 0, 1)); r.code != 0 {
			t.Errorf("a read got %+v", r)
		}
	}
	c := l.dial(t).greet()
	c.send(option(optExportName, []byte("c")))
	c.wantClosed()
}

func TestHandshakeIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := twoExports(t)
		c := l.dial(t).greet()
		if got, _ := c.ask(option(optGo, make([]byte, maxOptionLength+1))[:optionHeaderSize]); got != repErrTooBig {
			t.Errorf("a long option got %#x", got)
		}
		c.wantClosed()

		c = l.dial(t).greet()
		for range maxOptions + 2*maxOptionsPerExport {
			c.agree(option(optList, nil))
		}
		if _, err := c.Write(option(optList, nil)); err == nil {
			t.Error("the server took one option too many")
		}

		open := l.dial(t).greet().agree(goOption("a"))
		l.dial(t).greet().wantClosed() // synctest would report a deadlock
		time.Sleep(time.Hour)
		if r := open.do(command(cmdRead, 0, 0, 1)); r.code != 0 {
			t.Errorf("after an idle hour a read got %+v", r)
		}
	})
}
