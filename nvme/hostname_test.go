package nvme

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

func TestHostNamesAreStableAndAgree(t *testing.T) {
	const id = "8f6c1e2a-0b7d-4c55-9a31-5d2e7f40c1ab"
	name := func(o Options) (string, string) {
		s := &settings{Options: o}
		if err := s.nameHost(fstest.MapFS{}); err != nil {
			t.Fatal(err)
		}
		return s.HostNQN, s.hostID.String()
	}
	for _, o := range []Options{{HostID: " " + strings.ToUpper(id)}, {HostNQN: uuidNQN + id + "\r\n"}} {
		if nqn, got := name(o); nqn != uuidNQN+id || got != id {
			t.Errorf("%+v gives %s and %s", o, nqn, got)
		}
	}
	// Targets list hosts by these names, so no build may derive others.
	if _, got := name(Options{HostNQN: testHost}); got != "28c7feb6-12b1-587a-921e-e9c614dd17c8" {
		t.Errorf("the ID made from an NQN is now %s", got)
	}
	first, _ := name(Options{})
	if again, _ := name(Options{}); again != first {
		t.Errorf("the default NQN went from %s to %s", first, again)
	}
}

func TestHostNamesFromFiles(t *testing.T) {
	const id = "8f6c1e2a-0b7d-4c55-9a31-5d2e7f40c1ab"
	file := func(text string) *fstest.MapFile { return &fstest.MapFile{Data: []byte(text)} }
	for name, c := range map[string]struct {
		files  fstest.MapFS
		hostID string
		want   string // the NQN, or part of an error or a warning
	}{
		"both":         {fstest.MapFS{hostNQNFile: file(testHost + "\n"), hostIDFile: file(id)}, "", testHost},
		"an ID given":  {fstest.MapFS{hostNQNFile: file(testHost), hostIDFile: file("junk")}, id, testHost},
		"commented":    {fstest.MapFS{hostNQNFile: file("\ufeff# managed\r\n\r\n " + testHost + "\r\n")}, "", testHost},
		"an empty NQN": {fstest.MapFS{hostNQNFile: file("# none\n"), hostIDFile: file(id)}, "", uuidNQN + id},
		"a bad ID":     {fstest.MapFS{hostIDFile: file("007f0101")}, "", "in /etc/nvme/hostid is no UUID"},
		"unreadable":   {fstest.MapFS{hostNQNFile: {Mode: fs.ModeDir}}, "", "read /etc/nvme/hostnqn"},
	} {
		core, logs := observer.New(zap.WarnLevel)
		s := &settings{Options: Options{HostID: c.hostID, Logger: zap.New(core)}}
		err := s.nameHost(c.files)
		complaints := fmt.Sprint(err)
		for _, entry := range logs.All() {
			complaints += fmt.Sprint(entry.ContextMap())
		}
		if s.HostNQN != c.want && !strings.Contains(complaints, c.want) {
			t.Errorf("%s: %q; %s", name, s.HostNQN, complaints)
		}
	}
}

func TestTheLastGoodKeysOutlastABadFile(t *testing.T) {
	const key = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:"
	var text string
	var failure error
	s, err := Options{Subsystem: testNQN, HostSecret: key, Secrets: secretsFunc(func() (string, string, error) { return key, text, failure })}.resolve()
	if err != nil || s.currentKeys().Controller != nil {
		t.Fatal(err)
	}
	if text = key; s.currentKeys().Controller == nil {
		t.Error("the new key was not read")
	}
	if text = "half a k"; s.currentKeys().Controller == nil {
		t.Error("a damaged key replaced a good one")
	}
	if text, failure = "", errors.New("gone"); s.currentKeys().Controller == nil {
		t.Error("a missing key replaced a good one")
	}
}

type secretsFunc func() (host, controller string, err error)

func (f secretsFunc) Read() (host, controller string, err error) { return f() }
