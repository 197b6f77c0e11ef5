package settings

import (
	"os"
	"path/filepath"
	"testing"
)

func TestEditChangesOnlyTheNamedKeys(t *testing.T) {
	toFile := map[string][]string{"target": nil, "blk-file": {"/srv/a #1.raw"}}
	toPaths := map[string][]string{"target": {"x", "y"}, "blk-file": nil}
	for _, c := range []struct {
		before, section string
		values          map[string][]string
		after           string
	}{
		{"# mine\r\n  Target = a\r\ntarget=b\r\niops = 5\r\n", "", toFile, "# mine\r\n# before the move: Target = a\r\n# before the move: target=b\r\nblk-file = \"/srv/a #1.raw\"\r\niops = 5\r\n"},
		{"[disk a]\ntarget = a\n[ Disk b ]\nblk_file = b", "b", toPaths, "[disk a]\ntarget = a\n[ Disk b ]\n# before the move: blk_file = b\ntarget = x\ntarget = y"},
		{"[disk a]\ntarget = a\n", "b", toPaths, ""},
		{"target = a\n", "", map[string][]string{"target": {"x\nread-only = true"}}, ""},
	} {
		path := filepath.Join(t.TempDir(), "settings")
		if err := os.WriteFile(path, []byte(c.before), 0o640); err != nil {
			t.Fatal(err)
		}
		err, want := Edit(path, c.section, c.values), c.after
		if want == "" {
			want = c.before
		}
		got, _ := os.ReadFile(path)
		if info, _ := os.Stat(path); string(got) != want || (err != nil) != (c.after == "") || info.Mode() != 0o640 {
			t.Errorf("%q became %q with mode %v: %v", c.before, got, info.Mode(), err)
		}
	}
}
