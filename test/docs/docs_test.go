// Package docs checks the manual: its links, and that tests run its guides.
package docs

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

var checkout = os.DirFS("../..")

var (
	fencedBlock = regexp.MustCompile("(?ms)^ *```.*?^ *```$")
	codeSpan    = regexp.MustCompile("`[^`\n]*`")
	link        = regexp.MustCompile(`\]\(([^)\s]+)[^)]*\)`)
	heading     = regexp.MustCompile(`(?m)^#+ +(.*)$`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN_ -]`)
)

func read(t *testing.T, name string) string {
	t.Helper()
	text, err := fs.ReadFile(checkout, name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// filesIn lists the files below a folder whose names end in suffix.
func filesIn(t *testing.T, dir, suffix string) (names []string) {
	t.Helper()
	err := fs.WalkDir(checkout, dir, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && strings.HasSuffix(name, suffix) {
			names = append(names, name)
		}
		return err
	})
	if err != nil || len(names) == 0 {
		t.Fatalf("no *%s in %s: %v", suffix, dir, err)
	}
	return names
}

// relativeLinks returns the destinations of the links in Markdown that name no server.
func relativeLinks(markdown string) (destinations []string) {
	prose := codeSpan.ReplaceAllString(fencedBlock.ReplaceAllString(markdown, ""), "")
	for _, match := range link.FindAllStringSubmatch(prose, -1) {
		if !strings.Contains(match[1], "://") {
			destinations = append(destinations, match[1])
		}
	}
	return destinations
}

// anchors returns those that GitHub makes for the headings in Markdown.
func anchors(markdown string) (names []string) {
	seen := map[string]int{}
	for _, match := range heading.FindAllStringSubmatch(fencedBlock.ReplaceAllString(markdown, ""), -1) {
		title := strings.ToLower(link.ReplaceAllString(match[1], ""))
		name := strings.ReplaceAll(notInAnchor.ReplaceAllString(title, ""), " ", "-")
		if seen[name]++; seen[name] > 1 {
			name += "-" + strconv.Itoa(seen[name]-1)
		}
		names = append(names, name)
	}
	return names
}

func TestMarkdownIsReadAsGitHubReadsIt(t *testing.T) {
	const page = "# The `--fua` flag's [use](a.md)\n## Twice\n## Twice\n```sh\n# comment [x](code.md)\n```\n" +
		"[`b`](b.md#c \"title\"), ![plot](d.svg), `e[0](f)`, [g](https://example.com/h.md)\n"
	if got, want := anchors(page), []string{"the---fua-flags-use", "twice", "twice-1"}; !slices.Equal(got, want) {
		t.Errorf("the anchors are %q, want %q", got, want)
	}
	if got, want := relativeLinks(page), []string{"a.md", "b.md#c", "d.svg"}; !slices.Equal(got, want) {
		t.Errorf("the links are %q, want %q", got, want)
	}
}

func TestLinksResolve(t *testing.T) {
	for _, page := range append(filesIn(t, "docs", ".md"), "README.md", "CONTRIBUTING.md") {
		for _, destination := range relativeLinks(read(t, page)) {
			file, anchor, hasAnchor := strings.Cut(destination, "#")
			target := page
			if file != "" {
				target = path.Join(path.Dir(page), file)
			}
			if _, err := fs.Stat(checkout, target); err != nil {
				t.Errorf("%s links to %s, which does not exist", page, destination)
			} else if hasAnchor && !slices.Contains(anchors(read(t, target)), anchor) {
				t.Errorf("%s links to %s, but %s has no such heading", page, destination, target)
			}
		}
	}
}

func TestEveryPageIsListed(t *testing.T) {
	var listed []string
	for _, index := range []string{"README.md", "docs/internals/README.md"} {
		for _, destination := range relativeLinks(read(t, index)) {
			listed = append(listed, path.Join(path.Dir(index), destination))
		}
	}
	for _, page := range filesIn(t, "docs", ".md") {
		if !slices.Contains(listed, page) {
			t.Errorf("neither README.md nor docs/internals/README.md lists %s", page)
		}
	}
}

// A test that opens a page with rig.Terminal's Read fails unless it runs every block.
func TestEveryGuideIsRunByATest(t *testing.T) {
	_, table, _ := strings.Cut(read(t, "README.md"), "\n| Guide |")
	table, _, _ = strings.Cut(table, "\n\n")
	guides := relativeLinks(table)
	if len(guides) == 0 {
		t.Fatal("README.md has no table of guides")
	}
	var tests strings.Builder
	for _, name := range filesIn(t, "test", "_test.go") {
		tests.WriteString(read(t, name))
	}
	for _, guide := range guides {
		if strings.Contains(read(t, guide), "```sh\n") && !strings.Contains(tests.String(), ".Read("+strconv.Quote(guide)+")") {
			t.Errorf("%s has sh blocks, and no test under test/ reads it with rig.Terminal", guide)
		}
	}
}
