package settings

import (
	"reflect"
	"strings"
	"testing"
)

func TestFormsOfASection(t *testing.T) {
	want := map[string][]string{"target": {"a", "b"}, "read-only": {"true"}}
	for _, header := range []string{
		"[disk vm_1.a-b]", " [ DISK   vm_1.a-b ] # note", "[Disk \"vm_1.a-b\"]", "[disk 'vm_1.a-b'];", "[disk “vm_1.a-b”]",
		"[disk.vm_1.a-b]", "[disk: vm_1.a-b]", "[disk\tvm_1.a-b]", "[disk\u00a0vm_1.a-b]",
	} {
		f, err := parse("f", []byte("iops = 1\r\n"+header+"\r\n  TARGET = a\r\n\ttarget: b\r\nread_only\r\n"))
		if err != nil || len(f.entries) != 1 || len(f.sections) != 1 {
			t.Fatalf("%s: got %+v, %v", header, f, err)
		}
		if s := f.sections[0]; s.Name != "vm_1.a-b" || s.Err != nil || !reflect.DeepEqual(s.Values(), want) {
			t.Errorf("%s: got %+v", header, s)
		}
	}
}

func TestAMistakeBelongsToItsSection(t *testing.T) {
	for text, want := range map[string]string{
		"[disk]":                                 "f:3: \"[disk]\" starts no disk",
		"[disk b":                                "starts no disk",
		"[diskb]":                                "starts no disk",
		"[disk b] target = x":                    "starts no disk",
		"[disk b c]":                             "f:3: \"b c\" is not a name",
		"[disk -b]":                              "not a name",
		"[disk " + strings.Repeat("b", 65) + "]": "not a name",
		"[disk b]\n= 1":                          "f:4: the key is missing",
		"[disk b]\n[disk b]":                     "f:4: the disk b has another section at f:3",
	} {
		f, err := parse("f", []byte("[disk a]\ntarget = a\n"+text+"\ntarget = b\n[disk c]\ntarget = c\n"))
		if err != nil || len(f.sections) != 3 {
			t.Fatalf("%q: got %+v, %v", text, f, err)
		}
		a, b, c := f.sections[0], f.sections[1], f.sections[2]
		if b.Err == nil || !strings.Contains(b.Err.Error(), want) || a.Err != nil || c.Err != nil || len(a.entries) != 1 || len(c.entries) != 1 {
			t.Errorf("%q: got %+v", text, f.sections)
		}
	}
}
