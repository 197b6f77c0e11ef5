// Package api tests what the module promises to other Go programs.
package api

import (
	"go/doc"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const checkout = "../.."

// exampleFiles returns the text of each test file that has an example, by its path.
func exampleFiles(t *testing.T) map[string]string {
	t.Helper()
	files := map[string]string{}
	err := filepath.WalkDir(checkout, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, "_test.go") {
			return err
		}
		text, err := os.ReadFile(path)
		if strings.Contains(string(text), "\nfunc Example") {
			files[path] = string(text)
		}
		return err
	})
	if err != nil || len(files) == 0 {
		t.Fatalf("found %d files with examples: %v", len(files), err)
	}
	return files
}

func TestExamplesUseNothingInternal(t *testing.T) {
	private := regexp.MustCompile(`/internal[/"]|/vhost-blk-rdma/(test|tools)/`)
	for path, text := range exampleFiles(t) {
		file, err := parser.ParseFile(token.NewFileSet(), path, text, parser.ParseComments)
		if err != nil {
			t.Fatal(err)
		}
		for _, spec := range file.Imports {
			if private.MatchString(spec.Path.Value) {
				t.Errorf("%s imports %s, which other modules cannot use", path, spec.Path.Value)
			}
		}
		for _, example := range doc.Examples(file) {
			if example.Play == nil {
				t.Errorf("%s: Example%s is not a whole program; put it in package NAME_test, and use no name from another file", path, example.Name)
			}
		}
	}
}

func TestGuideQuotesTheExamples(t *testing.T) {
	guide, err := os.ReadFile(filepath.Join(checkout, "docs/go.md"))
	if err != nil {
		t.Fatal(err)
	}
	words := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	var examples string
	for _, text := range exampleFiles(t) {
		examples += words(text)
	}
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(string(guide), -1)
	if len(blocks) == 0 {
		t.Error("the guide has no Go code")
	}
	for _, block := range blocks {
		if !strings.Contains(examples, words(block[1])) {
			t.Errorf("no example has this code from the guide:\n%s", block[1])
		}
	}
}
