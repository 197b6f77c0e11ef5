package sidecar

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/nvme"
)

// endpoints makes a URL of each word. The host r is reached over RDMA.
func endpoints(hosts string) (urls []nvmeof.URL) {
	for host := range strings.FieldsSeq(hosts) {
		u := nvmeof.URL{Transport: nvmeof.TCP, Host: host, Port: nvmeof.DefaultPort}
		if host == "r" {
			u.Transport = nvmeof.RDMA
		}
		urls = append(urls, u)
	}
	return urls
}

// pathStates reads hosts such as "a", "b:down", "c:failed" and "d:inaccessible".
func pathStates(text string) (paths []nvme.PathStatus) {
	for word := range strings.FieldsSeq(text) {
		host, state, _ := strings.Cut(word, ":")
		u := endpoints(host)[0]
		p := nvme.PathStatus{Transport: u.Transport, Address: u.Address(), State: nvme.StateLive, ANA: state}
		if down, ok := map[string]string{"down": nvme.StateConnecting, "failed": nvme.StateFailed}[state]; ok {
			p.State, p.Error = down, "no answer"
		}
		paths = append(paths, p)
	}
	return paths
}

func hostsOf(urls []nvmeof.URL) string {
	var hosts []string
	for _, u := range urls {
		hosts = append(hosts, u.Host)
	}
	return strings.Join(hosts, " ")
}

func noRDMA() bool { return false }

func TestPathsFollowTheListing(t *testing.T) {
	for name, c := range map[string]struct{ paths, listed, remembered, add, drop string }{
		"a node comes":                        {paths: "a", listed: "a b", add: "b"},
		"a node goes":                         {paths: "a b c:down", listed: "a", drop: "b c"},
		"the new path is not up yet":          {paths: "a b:down", listed: "b"},
		"the new path is inaccessible":        {paths: "a b:inaccessible", listed: "b"},
		"nothing is listed":                   {paths: "named a"},
		"the operator's paths stay":           {paths: "named added:down a", listed: "a"},
		"a removed path stays away":           {paths: "a", listed: "a removed"},
		"a target may be only a service":      {paths: "a", listed: "a"},
		"a target that was a path is one":     {paths: "a", listed: "a", remembered: "named b", add: "named"},
		"old paths are tried when none works": {paths: "a:down", listed: "a", remembered: "b", add: "b"},
		"RDMA needs a device":                 {paths: "a", listed: "a r"},
		"a path in use outlasts its device":   {paths: "a r:down", listed: "a r"},
	} {
		choice := newPathChoice(endpoints("named"), noRDMA)
		choice.remember(endpoints(c.remembered))
		choice.override(endpoints("added")[0], true)
		choice.override(endpoints("removed")[0], false)
		add, drop := choice.plan(pathStates(c.paths), nvmeof.Listing{Paths: endpoints(c.listed)}, time.Now())
		if hostsOf(add) != c.add || hostsOf(drop) != c.drop {
			t.Errorf("%s: adds %q and drops %q, want %q and %q", name, hostsOf(add), hostsOf(drop), c.add, c.drop)
		}
	}
}

func TestAPathThatWasGivenUpReturnsWhenItIsListedAnew(t *testing.T) {
	choice := newPathChoice(nil, noRDMA)
	choice.plan(pathStates("a b"), nvmeof.Listing{Paths: endpoints("a b")}, time.Now())
	for _, step := range []struct{ listed, add string }{{"a b", ""}, {"a", ""}, {"a b", "b"}} {
		if add, _ := choice.plan(pathStates("a:down b:failed"), nvmeof.Listing{Paths: endpoints(step.listed)}, time.Now()); hostsOf(add) != step.add {
			t.Errorf("with %q listed it adds %q", step.listed, hostsOf(add))
		}
	}
}

func TestPathsBeyondTheLimitGetATurnWhenNoneWorks(t *testing.T) {
	var hosts []string
	for i := range nvme.MaxPaths + 3 {
		hosts = append(hosts, fmt.Sprint("h", i))
	}
	listing, now := nvmeof.Listing{Paths: endpoints(strings.Join(hosts, " "))}, time.Now()
	choice := newPathChoice(nil, noRDMA)
	choice.markTried(choice.untried(listing)...)
	dead := pathStates(strings.Join(hosts[1:nvme.MaxPaths], ":down ") + ":down")
	step := func(paths []nvme.PathStatus, wantAdd, wantDrop string) {
		t.Helper()
		if add, drop := choice.plan(paths, listing, now); hostsOf(add) != wantAdd || hostsOf(drop) != wantDrop {
			t.Fatalf("adds %q and drops %q, want %q and %q", hostsOf(add), hostsOf(drop), wantAdd, wantDrop)
		}
		now = now.Add(rotateEvery)
	}
	step(slices.Concat(pathStates("h0"), dead), "", "")
	step(slices.Concat(pathStates("h0"), dead), "", "")
	step(slices.Concat(pathStates("h0:down"), dead), "", "h1 h2 h3")
	step(slices.Concat(pathStates("h0:down"), dead[3:]), "h32 h33 h34", "")
}
