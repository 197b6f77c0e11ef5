package main

import (
	"flag"
	"fmt"
	"io"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/manual"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/qualify"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/top"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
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
[status fields](#status-fields), [volume fields](#volume-fields), [top fields](#top-fields), [qualify fields](#qualify-fields) and [metrics](#metrics). [Operations](operations.md) shows them in use.

Sizes are binary, and may be written `+"`4096`, `4k`, `1.5G` or `1GiB`. A time is `500ms`, `2m` or a bare\nnumber of seconds. `serve`"+` is the default command, so its name may be left out.

`, regenerate)
	writeCommands(&want)
	fmt.Fprint(&want, "\n## Status fields\n\nThe output of `status --json`. Counters run from the start of the process. Later versions may add fields.\n\n")
	fmt.Fprint(&want, "| Field | Type | Meaning |\n|---|---|---|\n")
	writeFields(t, &want, "", reflect.TypeFor[control.Status]())
	fmt.Fprint(&want, "\n## Volume fields\n\nThe output of `volume status`, `take` and `release` with `--json`.\n\n| Field | Type | Meaning |\n|---|---|---|\n")
	writeFields(t, &want, "", reflect.TypeFor[volumeReport]())
	fmt.Fprint(&want, "\n## Top fields\n\nEach line of `top --json` is an array with an object for each disk.\n\n| Field | Type | Meaning |\n|---|---|---|\n")
	writeFields(t, &want, "", reflect.TypeFor[top.Sample]())
	fmt.Fprint(&want, "\n## Qualify fields\n\nThe report of `qualify`, from `--report` or `--json`.\n\n| Field | Type | Meaning |\n|---|---|---|\n")
	writeFields(t, &want, "", reflect.TypeFor[qualify.Report]())
	fmt.Fprint(&want, "\n## Metrics\n\nEach has the label `disk`, the disk's name. The usual `go_*` and `process_*` metrics come with them.\n\n")
	fmt.Fprint(&want, "| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n")
	for _, m := range control.Metrics {
		fmt.Fprintf(&want, "| `%s` | %s | %s | %s |\n", m.Name, m.Type, code(strings.Join(m.Labels, "`, `")), cell(m.Help))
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
		if !field.IsExported() {
			continue
		}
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
		fmt.Fprintf(w, "| `%s` | %s | %s |\n", prefix+name, kind, cell(doc))
		if inner.Kind() == reflect.Struct {
			writeFields(t, w, path+".", inner)
		}
	}
}

func writeCommands(w io.Writer) {
	commands := allCommands(rootCommand())
	name := func(c *cobra.Command) string { return strings.TrimPrefix(c.CommandPath(), program+" ") }
	fmt.Fprint(w, "## Commands\n\n| Command | What it does |\n|---|---|\n")
	for _, c := range commands {
		fmt.Fprintf(w, "| [`%s`](#%s) | %s |\n", name(c), strings.ReplaceAll(name(c), " ", "-"), cell(c.Short))
	}
	for _, c := range commands {
		fmt.Fprintf(w, "\n### %s\n\n```text\n%s\n```\n", name(c), c.UseLine())
		if details := strings.TrimPrefix(c.Long, c.Short+"."); details != "" {
			fmt.Fprintf(w, "\n%s\n", cell(details[1:]))
		}
		for _, topic := range manual.Topics(c.Flags()) {
			if topic.Name() != "Flags" {
				fmt.Fprintf(w, "\n#### %s\n", topic.Name())
			}
			fmt.Fprint(w, "\n| Flag | Default | Meaning |\n|---|---|---|\n")
			topic.VisitAll(func(f *pflag.Flag) { writeFlag(w, c.Flag(f.Name)) })
		}
		fmt.Fprintf(w, "\n```sh\n%s\n```\n", strings.ReplaceAll(c.Example[2:], "\n  ", "\n"))
	}
	for _, t := range topics {
		fmt.Fprintf(w, "\n## %s\n\n| %s | Meaning |\n|---|---|\n", t.title, t.column)
		for _, item := range t.items {
			fmt.Fprintf(w, "| %s | %s |\n", code(item.term), cell(item.text))
		}
	}
}

func writeFlag(w io.Writer, f *pflag.Flag) {
	argument, meaning := pflag.UnquoteUsage(f)
	spelling, byDefault := "--"+f.Name, f.DefValue
	if f.Shorthand != "" {
		spelling = "-" + f.Shorthand + ", " + spelling
	}
	if f.NoOptDefVal == "" {
		spelling += " " + argument
	}
	if slices.Contains([]string{"0", "0s", "false", "[]", "-1"}, byDefault) || strings.Contains(meaning, "(default") {
		byDefault = ""
	}
	fmt.Fprintf(w, "| %s | %s | %s |\n", code(spelling), code(byDefault), cell(meaning))
}

var (
	markdownEscapes = strings.NewReplacer("|", `\|`, "<", `\<`, "*", `\*`, "\n", " ")
	flagInText      = regexp.MustCompile(`--[a-z][a-z0-9-]*`)
)

// cell makes plain text fit for a Markdown table.
func cell(text string) string {
	return flagInText.ReplaceAllString(markdownEscapes.Replace(text), "`$0`")
}

// code does the same for what is typed.
func code(text string) string {
	if text == "" {
		return ""
	}
	return "`" + strings.ReplaceAll(text, "|", `\|`) + "`"
}
