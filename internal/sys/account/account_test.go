package account

import "testing"

func TestGroupID(t *testing.T) {
	for group, want := range map[string]int{"root": 0, "0": 0, "54321": 54321, "+54321": 54321} {
		if gid, ok := GroupID(group); !ok || gid != want {
			t.Errorf("%q is %d, %v", group, gid, ok)
		}
	}
	for _, group := range []string{"", "no-such-group", "-1", "4294967295", "4294967296"} {
		if gid, ok := GroupID(group); ok {
			t.Errorf("%q is %d", group, gid)
		}
	}
}
