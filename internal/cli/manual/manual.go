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

// SetHelp makes every command's help fit 80 columns. That of root also names the flags
// of its default command.
//
// A template would keep the linker from dropping unused methods, which takes megabytes.
func SetHelp(root *cobra.Command, defaultCommand string) {
	root.SetHelpFunc(func(cmd *cobra.Command, _ []string) {
		w, shown := cmd.OutOrStdout(), cmd
		fmt.Fprintf(w, "%s\nUsage:\n", wrap(cmd.Long))
		if cmd == root {
			shown, _, _ = root.Find([]string{defaultCommand})
			fmt.Fprintf(w, "  %s%s\n", root.Name(), strings.TrimPrefix(shown.Use, defaultCommand))
		}
		fmt.Fprintf(w, "  %s\n", cmd.UseLine())
		if cmd.HasSubCommands() {
			fmt.Fprint(w, "\nCommands:\n")
		}
		for _, child := range cmd.Commands() {
			if !child.Hidden {
				fmt.Fprintf(w, "  %-11s %s\n", child.Name(), child.Short)
			}
		}
		for _, topic := range Topics(cmd.Flags()) {
			fmt.Fprintf(w, "\n%s:\n%s", topic.Name(), topic.FlagUsagesWrapped(width))
		}
		if cmd == root {
			fmt.Fprintf(w, "\n'%s help %s' describes the flags of the default command:\n", root.Name(), defaultCommand)
			fmt.Fprintf(w, "%s", wrap("--"+strings.Join(settings.Names(shown.Flags()), " --")))
		}
		fmt.Fprintf(w, "\nExamples:\n%s\n", shown.Example)
	})
}

func wrap(text string) []byte {
	paragraph := &comment.Paragraph{Text: []comment.Text{comment.Plain(text)}}
	return (&comment.Printer{TextWidth: width}).Text(&comment.Doc{Content: []comment.Block{paragraph}})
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
