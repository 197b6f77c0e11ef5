package sidecar

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAMoveRecordOfVersion1OpensWhole(t *testing.T) {
	sample, err := os.ReadFile("testdata/v1.move")
	path := filepath.Join(t.TempDir(), "disk.move")
	var want bytes.Buffer
	if err := errors.Join(err, json.Compact(&want, sample), os.WriteFile(path, sample, 0o600)); err != nil {
		t.Fatal(err)
	}
	f, err := readMoves(path)
	if got, _ := json.Marshal(f); err != nil || string(got) != want.String() {
		t.Fatalf("got %s, %v", got, err)
	}
	for _, bad := range [][]byte{sample[:100], bytes.Replace(sample, []byte(": 1,"), []byte(": 2,"), 1)} {
		if err := os.WriteFile(path, bad, 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := readMoves(path); err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: %v", bad, err)
		}
	}
}
