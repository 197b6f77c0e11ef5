package rig

import (
	"strings"
	"sync"
	"testing"
)

var lockDirs = struct {
	sync.Mutex
	ofTest  map[testing.TB]string
	takenBy map[string]bool // By the path of a binary.
}{ofTest: map[testing.TB]string{}, takenBy: map[string]bool{}}

// LockDir returns the folder of volume locks that a test's sidecars share by
// default. Each test and subtest has its own, so tests that run side by side may
// use volumes of the same identity.
func LockDir(t testing.TB) string {
	t.Helper()
	lockDirs.Lock()
	defer lockDirs.Unlock()
	if lockDirs.ofTest[t] == "" {
		lockDirs.ofTest[t] = Dir(t)
	}
	return lockDirs.ofTest[t]
}

// takesLockDir reports whether a binary has --lock-dir. An older one refuses to
// start with the flag's variable set.
func takesLockDir(t testing.TB, binary string) bool {
	t.Helper()
	lockDirs.Lock()
	defer lockDirs.Unlock()
	takes, known := lockDirs.takenBy[binary]
	if !known {
		takes = strings.Contains(Try(t, binary, "help", "serve").Stdout, "--lock-dir")
		lockDirs.takenBy[binary] = takes
	}
	return takes
}
