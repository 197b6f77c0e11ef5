package main

import (
	"flag"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/manual"
)

var update = flag.Bool("update", false, "rewrite docs/reference.md")

const (
	referencePath = "../../docs/reference.md"
	regenerate    = "go test ./cmd/vhost-blk-rdma -run Reference -update"
)

func TestReferenceIsCurrent(t *testing.T) {
	var want strings.Builder
	fmt.Fprintf(&want, `# Reference

<!-- Generated from the code by: %s -->

[Commands](#commands), [exit codes](#exit-codes), [environment](#environment), [files](#files),
[status fields](#status-fields), [volume fields](#volume-fields) and [metrics](#metrics). [Operations](operations.md) shows them in use.

Sizes are binary, and may be written `+"`4096`, `4k`, `1.5G` or `1GiB`. A time is `500ms`, `2m` or a bare\nnumber of seconds. `serve`"+` is the default command, so its name may be left out.

`, regenerate)
	describeProgram().Markdown(&want)
	fmt.Fprint(&want, "\n## Status fields\n\nThe output of `status --json`. Counters run from the start of the process. Later versions may add fields.\n\n")
	fmt.Fprint(&want, "| Field | Type | Meaning |\n|---|---|---|\n")
	writeFields(t, &want, "", reflect.TypeFor[control.Status]())
	fmt.Fprint(&want, "\n## Volume fields\n\nThe output of `volume status`, `take` and `release` with `--json`.\n\n| Field | Type | Meaning |\n|---|---|---|\n")
	writeFields(t, &want, "", reflect.TypeFor[volumeReport]())
	fmt.Fprint(&want, "\n## Metrics\n\nEach has the label `disk`, the disk's name. The usual `go_*` and `process_*` metrics come with them.\n\n")
	fmt.Fprint(&want, "| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n")
	for _, m := range control.Metrics {
		fmt.Fprintf(&want, "| `%s` | %s | %s | %s |\n", m.Name, m.Type, manual.Code(strings.Join(m.Labels, "`, `")), manual.Cell(m.Help))
	}

	if *update {
		if err := os.WriteFile(referencePath, []byte(want.String()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	got, err := os.ReadFile(referencePath)
	if err != nil || string(got) != want.String() {
		have := strings.Split(string(got), "\n")
		missing := slices.DeleteFunc(strings.Split(want.String(), "\n"), func(line string) bool { return slices.Contains(have, line) })
		t.Errorf("docs/reference.md is behind the code; run: %s\nIt lacks:\n%s", regenerate, strings.Join(missing[:min(len(missing), 5)], "\n"))
	}
}

func writeFields(t *testing.T, w io.Writer, prefix string, of reflect.Type) {
	for field := range of.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		doc, inner, path := field.Tag.Get("doc"), field.Type, prefix+name
		if doc == "" {
			t.Errorf("%v.%s has no doc tag", of, field.Name)
		} else if doc == "-" {
			continue
		}
		kind := "number"
		switch inner.Kind() {
		case reflect.Bool:
			kind = "boolean"
		case reflect.String:
			kind = "string"
		case reflect.Struct:
			kind = "object"
		case reflect.Map:
			kind, inner, path = "object", inner.Elem(), path+".*"
		case reflect.Slice:
			if kind, inner, path = "array", inner.Elem(), path+"[]"; inner.Kind() == reflect.Uint8 {
				kind = "object" // raw JSON
			}
		}
		fmt.Fprintf(w, "| `%s` | %s | %s |\n", prefix+name, kind, manual.Cell(doc))
		if inner.Kind() == reflect.Struct {
			writeFields(t, w, path+".", inner)
		}
	}
}
