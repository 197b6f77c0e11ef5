// Package manual sets cobra's help and man page up for commands whose flags come in groups.
package manual

import (
	"bytes"
	"cmp"
	"fmt"
	"go/doc/comment"
	"io"
	"slices"
	"strings"

	"github.com/cpuguy83/go-md2man/v2/md2man"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/settings"
)

const (
	topicKey = "topic"
	width    = 80
)

// Group puts the flags that register declares under a title.
func Group(fs *pflag.FlagSet, title string, register ...func(*pflag.FlagSet)) {
	before := map[string]bool{}
	fs.VisitAll(func(f *pflag.Flag) { before[f.Name] = true })
	for _, declare := range register {
		declare(fs)
	}
	fs.VisitAll(func(f *pflag.Flag) {
		if !before[f.Name] && f.Annotations[topicKey] == nil {
			_ = fs.SetAnnotation(f.Name, topicKey, []string{title})
		}
	})
}

// Topics divides flags by their groups. Each set is named by its title.
func Topics(fs *pflag.FlagSet) (topics []*pflag.FlagSet) {
	fs.VisitAll(func(f *pflag.Flag) {
		if f.Hidden || f.Name == "help" {
			return
		}
		title := cmp.Or(strings.Join(f.Annotations[topicKey], ""), "Flags")
		i := slices.IndexFunc(topics, func(t *pflag.FlagSet) bool { return t.Name() == title })
		if i < 0 {
			i, topics = len(topics), append(topics, pflag.NewFlagSet(title, pflag.ContinueOnError))
			topics[i].SortFlags = false
		}
		shown := *f
		if f.NoOptDefVal == "true" {
			shown.NoOptDefVal = "" // a switch is listed without a value
		}
		if f.DefValue == "-1" || f.DefValue == "0s" { // these mean that there is none
			shown.DefValue = "0"
		}
		topics[i].AddFlag(&shown)
	})
	return topics
}

const helpTemplate = `{{wrap .Long}}
Usage:
{{if not .HasParent}}{{with default .}}  {{.Root.Name}} {{slice .Use (len .Name) | trim}}
{{end}}{{end}}  {{.UseLine}}
{{with .Commands}}
Commands:
{{range .}}{{if not .Hidden}}  {{rpad .Name 11}} {{.Short}}
{{end}}{{end}}{{end}}{{range topics .Flags}}
{{.Name}}:
{{.FlagUsagesWrapped 80}}{{end}}{{if not .HasParent}}{{with default .}}
'{{.Root.Name}} help {{.Name}}' describes the flags of the default command:
{{wrap (names .Flags)}}{{template "examples" .}}{{end}}{{end}}{{template "examples" .}}
{{- define "examples"}}{{with .Example}}
Examples:
{{.}}
{{end}}{{end}}`

// SetHelp makes every command's help fit 80 columns. That of root also names the flags
// of its default command.
func SetHelp(root *cobra.Command, defaultCommand string) {
	cobra.AddTemplateFuncs(map[string]any{
		"topics": Topics,
		"wrap": func(text string) string {
			paragraph := &comment.Paragraph{Text: []comment.Text{comment.Plain(text)}}
			return string((&comment.Printer{TextWidth: width}).Text(&comment.Doc{Content: []comment.Block{paragraph}}))
		},
		"default": func(root *cobra.Command) (*cobra.Command, error) {
			cmd, _, err := root.Find([]string{defaultCommand})
			return cmd, err
		},
		"names": func(fs *pflag.FlagSet) string { return "--" + strings.Join(settings.Names(fs), " --") },
	})
	root.SetHelpTemplate(helpTemplate)
}

// Man writes one man page for root and all its commands, and ends it with some Markdown.
func Man(w io.Writer, root *cobra.Command, appendix string) error {
	var page bytes.Buffer
	fmt.Fprintf(&page, "%% %s 1\n# NAME\n%s - %s\n", strings.ToUpper(root.Name()), root.Name(), root.Short)
	writeCommands(&page, root)
	_, err := w.Write(md2man.Render([]byte(page.String() + appendix)))
	return err
}

func writeCommands(w io.Writer, parent *cobra.Command) {
	for _, cmd := range parent.Commands() {
		fmt.Fprintf(w, "\n# %s\n```\n", strings.ToUpper(strings.TrimPrefix(cmd.CommandPath(), cmd.Root().Name()+" ")))
		cmd.SetOut(w)
		_ = cmd.Help()
		fmt.Fprint(w, "```\n")
		writeCommands(w, cmd)
	}
}
