package dhchap

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"math/big"
	"slices"
	"strings"
	"testing"
)

const hostNQN, subsystemNQN = "nqn.2026-01.test:host", "nqn.2026-01.test:disk"

func secretText(hashID int, key []byte) string {
	raw := le.AppendUint32(slices.Clone(key), crc32.ChecksumIEEE(key))
	return fmt.Sprintf("DHHC-1:%02d:%s:", hashID, base64.StdEncoding.EncodeToString(raw))
}

func secret(t testing.TB, hashID int, fill byte) *Secret {
	s, err := ParseSecret(secretText(hashID, bytes.Repeat([]byte{fill}, 16+16*max(hashID, 1))))
	if err != nil {
		t.Fatal(err)
	}
	return &s
}

// controller is the other side. Linux's target plays it in the lab's tests.
type controller struct {
	hashID, groupID byte
	host, own       *Secret
	tamper          func(msg []byte)

	sent     [][]byte // by the host
	next, c1 []byte
}

var controllerExponent = big.NewInt(0x1234567)

func (c *controller) Receive(buf []byte) error {
	if copy(buf, c.next); c.tamper != nil {
		c.tamper(buf)
	}
	return nil
}

func (c *controller) raise(base *big.Int) []byte {
	if c.groupID == 0 {
		return nil
	}
	g := groups[c.groupID]
	return new(big.Int).Exp(base, controllerExponent, g.prime()).FillBytes(make([]byte, g.bytes))
}

func (c *controller) Send(msg []byte) error {
	c.sent = append(c.sent, msg)
	size, id := hashes[c.hashID]().Size(), msg[4:6]
	switch kind(msg) {
	case negotiate:
		c.c1 = random(size)
		public := c.raise(big.NewInt(2))
		c.next = slices.Concat([]byte{1, 1, 0, 0}, id, []byte{byte(size), 0, c.hashID, c.groupID},
			le.AppendUint16(nil, uint16(len(public))), []byte("seq1"), c.c1, public)
	case reply:
		mac := func(key []byte, parts ...[]byte) []byte {
			m := hmac.New(hashes[c.hashID], key)
			m.Write(slices.Concat(parts...))
			return m.Sum(nil)
		}
		c1, r1, c2 := c.c1, msg[16:16+size], msg[16+size:16+2*size]
		if shared := c.raise(new(big.Int).SetBytes(msg[16+2*size:])); shared != nil {
			h := hashes[c.hashID]()
			h.Write(shared)
			c1, c2 = mac(h.Sum(nil), c1), mac(h.Sum(nil), c2)
		}
		c.next = slices.Concat([]byte{1, 3, 0, 0}, id, []byte{byte(size), 0, msg[8], 0, 0, 0, 0, 0, 0, 0})
		if !bytes.Equal(r1, mac(c.host.key(hostNQN), c1, []byte("seq1"), id, []byte("\x00HostHost"+hostNQN+"\x00"+subsystemNQN))) {
			c.next = slices.Concat([]byte{0, 0xf1, 0, 0}, id, []byte{1, 1})
		} else if msg[8] == 1 {
			c.next = append(c.next, mac(c.own.key(subsystemNQN), c2, msg[12:16], id, []byte("\x00Controller"+subsystemNQN+"\x00"+hostNQN))...)
		}
	}
	return nil
}

func (c *controller) last() kind { return kind(c.sent[len(c.sent)-1]) }

func TestEveryHashAndGroup(t *testing.T) {
	for n := range 3 * len(groups) {
		hashID, groupID := byte(1+n%3), byte(n/3)
		for _, mutual := range []bool{false, true} {
			c := &controller{hashID: hashID, groupID: groupID, host: secret(t, n%4, 1), own: secret(t, 3-n%4, 2)}
			cfg, want := Config{hostNQN, subsystemNQN, c.host, nil}, reply
			if mutual {
				cfg.Controller, want = c.own, success2
			}
			if err := Authenticate(c, cfg); err != nil || c.last() != want {
				t.Errorf("hash %d, group %d, mutual %v: %v after message %x", hashID, groupID, mutual, err, c.last())
			}
		}
	}
}

func TestFailuresSayWhose(t *testing.T) {
	host, own, wrong := secret(t, 1, 1), secret(t, 1, 2), secret(t, 1, 3)
	in := func(k kind, change func([]byte)) func([]byte) {
		return func(msg []byte) {
			if kind(msg) == k {
				change(msg)
			}
		}
	}
	public := func(value *big.Int) func([]byte) {
		return in(challenge, func(m []byte) { value.FillBytes(m[48:][:256]) })
	}
	for name, tc := range map[string]struct {
		host, own *Secret
		tamper    func([]byte)
		want      string
		last      kind
	}{
		"host key":       {wrong, own, nil, "refused the host's secret: --dhchap-secret-file", reply},
		"controller key": {host, wrong, nil, "controller's secret: --dhchap-ctrl-secret-file", failure2},
		"proof left out": {host, own, in(success1, func(m []byte) { m[8] = 0 }), "controller's secret", failure2},
		"empty proof":    {host, own, in(success1, func(m []byte) { m[6] = 0 }), "0 bytes instead of 32", failure2},
		"skipped steps":  {host, own, in(challenge, func(m []byte) { m[1] = 3 }), "instead of 0101", failure2},
		"transaction":    {host, own, in(success1, func(m []byte) { m[4]++ }), "another transaction", failure2},
		"unknown hash":   {host, own, in(challenge, func(m []byte) { m[8] = 4 }), "hash 4", failure2},
		"unknown group":  {host, own, in(challenge, func(m []byte) { m[9] = 6 }), "group 6", failure2},
		"long challenge": {host, own, in(challenge, func(m []byte) { m[6] = 255 }), "255 bytes", failure2},
		"long value":     {host, own, in(challenge, func(m []byte) { m[11] = 255 }), "65280 bytes", failure2},
		"value 1":        {host, own, public(big.NewInt(1)), "outside the group", failure2},
		"value p-1":      {host, own, public(new(big.Int).Sub(groups[1].prime(), big.NewInt(1))), "outside the group", failure2},
		"no common hash": {host, own, func(m []byte) { m[0], m[1], m[7] = 0, 0xf1, 4 }, "no usable hash", negotiate},
	} {
		c := &controller{hashID: 1, groupID: 1, host: host, own: own, tamper: tc.tamper}
		err := Authenticate(c, Config{hostNQN, subsystemNQN, tc.host, tc.own})
		if err == nil || !strings.Contains(err.Error(), tc.want) || c.last() != tc.last {
			t.Errorf("%s: %v after message %x, want %q after %x", name, err, c.last(), tc.want, tc.last)
		}
	}
	if err := Authenticate(nil, Config{}); !errors.Is(err, ErrNoSecret) {
		t.Errorf("without a secret: %v", err)
	}
}

// The digests are of the primes that `openssl genpkey -genparam -algorithm DH
// -pkeyopt group:ffdheN` prints.
// abrupt hangs up instead of answering the host's proof.
type abrupt struct{ controller }

var errHungUp = errors.New("hung up")

func (a *abrupt) Receive(buf []byte) error {
	if len(a.sent) > 1 {
		return errHungUp
	}
	return a.controller.Receive(buf)
}

func TestAHangUpAfterTheProofPointsToTheSecret(t *testing.T) {
	key := secret(t, 0, 1)
	err := Authenticate(&abrupt{controller{hashID: 1, host: key}}, Config{HostNQN: hostNQN, SubsystemNQN: subsystemNQN, Host: key})
	if !errors.Is(err, errHungUp) || !strings.Contains(err.Error(), "if this repeats, the target refused the host's secret") {
		t.Errorf("got %v", err)
	}
}

func TestPrimesAreTheStandardOnes(t *testing.T) {
	for id, want := range map[int]string{
		1: "9cd3b7f336872f46c09428d1bbc19877",
		2: "0eaf67db3a839156d5013494a5318a77",
		3: "4648414224ac881b3d0dc59b466f96d0",
		4: "227ac9066b3ddd9e193670cda2388fa8",
		5: "770b14efaf6f049929c523113b3fa99a",
	} {
		if got := fmt.Sprintf("%x", sha256.Sum256(groups[id].prime().Bytes())); got[:32] != want {
			t.Errorf("group %d has digest %s", id, got)
		}
	}
}

func TestParseSecret(t *testing.T) {
	key := []byte("0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKL")
	good := secretText(0, key)
	for _, text := range []string{
		good, "\ufeff " + good + " \r\n", `"` + good + `"`, good[:40] + "\n  " + good[40:],
		"dhhc" + good[4:], strings.TrimRight(good, ":="),
	} {
		if s, err := ParseSecret(text); err != nil || !bytes.Equal(s.key(hostNQN), key) {
			t.Errorf("%q: %v", text, err)
		}
	}
	for want, text := range map[string]string{
		"empty":         " \n",
		"TLS key":       "NVMeTLSkey-1:01" + good[9:],
		"more than one": good + "\n" + good,
		"format":        good[10:],
		"hash field":    secretText(4, key),
		"base64":        good[:30] + "!" + good[31:],
		"has 47 bytes":  secretText(0, key[1:]),
		"has 0 bytes":   "DHHC-1:00:AA:",
		"checksum":      good[:30] + "+" + good[31:],
	} {
		_, err := ParseSecret(text)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), good[12:20]) {
			t.Errorf("%q: got %v, want %q and none of the key", text, err, want)
		}
	}
}

func TestSecretNeverPrints(t *testing.T) {
	s := secret(t, 0, 'K')
	for _, holder := range []any{s, *s, Config{Host: s}, struct{ hidden Secret }{*s}, struct{ hidden *Secret }{s}} {
		encoded, _ := json.Marshal(holder)
		out := string(encoded) + fmt.Sprintf("%[1]v %+[1]v %#[1]v %[1]s %[1]x %[1]d", holder)
		for _, leak := range []string{"KKKK", "75 75", "4b4b4b4b", "0x4b, ", "S0tL"} {
			if strings.Contains(out, leak) {
				t.Errorf("%T prints as %s", holder, out)
			}
		}
	}
}

// FuzzAuthenticate lets a target without the controller's key say anything.
func FuzzAuthenticate(f *testing.F) {
	host, own := secret(f, 1, 1), secret(f, 1, 2)
	for groupID := range byte(2) {
		var seen [][]byte
		c := &controller{hashID: 1 + groupID, groupID: groupID, host: host, own: own}
		c.tamper = func([]byte) { seen = append(seen, c.next) }
		if err := Authenticate(c, Config{hostNQN, subsystemNQN, host, own}); err != nil {
			f.Fatal(err)
		}
		f.Add(seen[0], seen[1])
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		if Authenticate(&script{answers: [][]byte{first, second}}, Config{hostNQN, subsystemNQN, host, own}) == nil {
			t.Fatal("an impostor passed")
		}
	})
}

// script gives canned answers, within the host's transaction.
type script struct {
	answers     [][]byte
	transaction []byte
}

func (s *script) Send(msg []byte) error {
	s.transaction = msg[4:6]
	return nil
}

func (s *script) Receive(buf []byte) error {
	copy(buf, s.answers[0])
	copy(buf[4:], s.transaction)
	s.answers = s.answers[1:]
	return nil
}

func FuzzParseSecret(f *testing.F) {
	f.Add(secretText(3, make([]byte, 64)))
	f.Fuzz(func(t *testing.T, text string) {
		if s, err := ParseSecret(text); err == nil && len(s.key(hostNQN)) < 32 {
			t.Fatal("accepted a short key")
		}
	})
}
