package control

import (
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
)

// The command's tests check each call and answer. This checks that nothing is left out.
func TestTheDescriptionHasEveryRouteFieldAndCode(t *testing.T) {
	spec, err := openapi3.NewLoader().LoadFromData(OpenAPI)
	must(t, err)
	must(t, spec.Validate(t.Context()))
	same := func(what string, described, served []string) {
		t.Helper()
		slices.Sort(described)
		if slices.Sort(served); !slices.Equal(described, served) {
			t.Errorf("%s: described are %q, and served %q", what, described, served)
		}
	}

	var routes []string
	for path, item := range spec.Paths.Map() {
		for method := range item.Operations() {
			routes = append(routes, method+" "+path)
		}
	}
	same("routes", routes, append(slices.Collect(maps.Keys(new(API).routes())), "GET /status", "POST /settings", "GET /metrics"))

	for name, body := range map[string]any{
		"Sidecar": SidecarInfo{}, "SidecarChange": SidecarChange{}, "Disk": DiskInfo{}, "NewDisk": NewDisk{},
		"Change": Change{}, "Event": Event{}, "Error": Error{},
	} {
		var fields []string
		for field := range reflect.TypeOf(body).Fields() {
			key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			fields = append(fields, key)
		}
		same(name, slices.Collect(maps.Keys(spec.Components.Schemas[name].Value.Properties)), fields)
	}

	var described, served []string
	for _, code := range spec.Components.Schemas["Error"].Value.Properties["code"].Value.Enum {
		described = append(described, code.(string))
	}
	for code := range codes {
		served = append(served, string(code))
	}
	same("codes", described, served)
}

func TestAReaderThatFallsBehindLosesItsStreamAndHoldsUpNobody(t *testing.T) {
	a := NewAPI(nil)
	stream, cancel, err := a.subscribe()
	must(t, err)
	defer cancel()
	for range streamBacklog + 2 {
		a.Publish(EventAdded, "a")
	}
	got := 0
	for range stream {
		got++
	}
	if got != streamBacklog {
		t.Errorf("the stream ended after %d events", got)
	}
}
