package nvmetcp

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"
)

// listen hands each connection to serve once its ICReq is in.
func listen(t testing.TB, options Options, serve func(net.Conn)) *Dialer {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			context.AfterFunc(t.Context(), func() { _ = c.Close() })
			if _, err := io.ReadFull(c, make([]byte, initialBytes)); err == nil {
				serve(c)
			}
		}
	}()
	return New("127.0.0.1", uint16(l.Addr().(*net.TCPAddr).Port), options)
}

func initialResponse(change func([]byte)) []byte {
	h := (&[128]byte{0: 1, 2: 128, 4: 128, 14: 0x40})[:]
	change(h)
	return h
}

func TestDialErrorsNameCauseAndCure(t *testing.T) {
	says := func(options Options, answer []byte) *Dialer {
		return listen(t, options, func(c net.Conn) { _, _ = c.Write(answer) })
	}
	with := func(at int, value byte) []byte { return initialResponse(func(h []byte) { h[at] = value }) }
	closed := must(net.Listen("tcp", "127.0.0.1:0"))
	defer closed.Close()
	// Bound on 127.0.0.1, the port is nobody's on 127.0.0.2.
	refusing := New("127.0.0.2", uint16(closed.Addr().(*net.TCPAddr).Port), Options{})

	for want, dialer := range map[string]*Dialer{
		"connection refused: check that the target is running": refusing,
		"does not speak NVMe/TCP":                              says(Options{}, []byte("SSH-2.0-x\r\n")),
		"refused the NVMe/TCP handshake":                       says(Options{}, (&[24]byte{0: 3, 2: 24, 4: 24})[:]),
		"hung up during":                                       listen(t, Options{}, func(c net.Conn) { _ = c.Close() }),
		"leave out --hdr-digest":                               says(Options{HeaderDigest: true}, with(11, 0)),
		"leave out --data-digest":                              says(Options{HeaderDigest: true, DataDigest: true}, with(11, 1)),
		"insists on digests":                                   says(Options{}, with(11, 3)),
		"version 1":                                            says(Options{}, with(8, 1)),
		"aligned to 132":                                       says(Options{}, with(10, 32)),
		"takes 0 bytes":                                        says(Options{}, with(14, 0)),
		`"eth0" is not an IP address`:                          says(Options{SourceAddress: "eth0"}, nil),
		"another IP version":                                   says(Options{SourceAddress: "::1"}, nil),
		"not this machine's":                                   says(Options{SourceAddress: "203.0.113.7"}, nil),
		"cannot resolve the name":                              New("no..name", 4420, Options{}),
	} {
		_, err := dialer.Dial(t.Context(), testQueue)
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), dialer.Address()) {
			t.Errorf("got %v, want %q and the address", err, want)
		}
	}
}

func TestDialGivesUpOnSilence(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := listen(t, Options{}, func(net.Conn) {}).Dial(ctx, testQueue); err == nil || !strings.Contains(err.Error(), "no answer") {
		t.Errorf("after the deadline: %v", err)
	}
	ctx, cancel = context.WithCancel(t.Context())
	defer cancel()
	if _, err := listen(t, Options{}, func(net.Conn) { cancel() }).Dial(ctx, testQueue); !errors.Is(err, context.Canceled) {
		t.Errorf("after a cancellation: %v", err)
	}
}

func TestDialUsesTheSourceAddress(t *testing.T) {
	from := make(chan string, 1)
	dialer := listen(t, Options{SourceAddress: "127.0.0.9"}, func(c net.Conn) {
		from <- c.RemoteAddr().(*net.TCPAddr).IP.String()
		_, _ = c.Write(initialResponse(func([]byte) {}))
	})
	defer must(dialer.Dial(t.Context(), testQueue)).Close()
	if got := <-from; got != "127.0.0.9" {
		t.Errorf("connected from %s", got)
	}
}
