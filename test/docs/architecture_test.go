package docs

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"regexp"
	"strings"
	"testing"
)

func TestTheArchitectureNamesCodeThatExists(t *testing.T) {
	declared := map[string]bool{}
	for _, name := range filesIn(t, ".", ".go") {
		file, err := parser.ParseFile(token.NewFileSet(), name, read(t, name), parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.TypeSpec:
				declared[file.Name.Name+"."+node.Name.Name] = true
			case *ast.FuncDecl:
				receiver := ""
				if node.Recv != nil {
					receiver = strings.TrimPrefix(types.ExprString(node.Recv.List[0].Type), "*") + "."
				}
				declared[file.Name.Name+"."+receiver+node.Name.Name] = true
			}
		}
	}
	named := regexp.MustCompile("`(\\w+(?:\\.\\w+)+)`").FindAllStringSubmatch(read(t, "docs/architecture.md"), -1)
	for _, match := range named {
		if !declared[match[1]] && !strings.HasPrefix(match[1], "io.") {
			t.Errorf("docs/architecture.md names %s, which the code does not have", match[1])
		}
	}
	if len(named) < 50 {
		t.Errorf("only %d names were found", len(named))
	}
}
