package nvmeof

import (
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/usage"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/dhchap"
)

// KeyFiles name the files that hold the DH-HMAC-CHAP keys.
type KeyFiles struct{ Host, Controller string }

// Read returns both keys, and an empty one for a file that is not named.
func (f KeyFiles) Read() (host, controller string, err error) {
	if host, err = readSecret("--dhchap-secret-file", f.Host); err == nil {
		controller, err = readSecret("--dhchap-ctrl-secret-file", f.Controller)
	}
	return host, controller, err
}

// Rereadable is false where a key comes from a pipe, which can be read only once.
func (f KeyFiles) Rereadable() bool {
	for _, path := range []string{f.Host, f.Controller} {
		if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
			return false
		}
	}
	return true
}

func readSecret(flag, path string) (string, error) {
	if path == "" {
		return "", nil
	}
	if strings.Contains(strings.ToUpper(path), "DHHC-1:") {
		return "", usage.Errorf("%s takes a file's name, not the key itself, which other users could read in the process list", flag)
	}
	file, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("%s: %w; name a readable file with a key from nvme gen-dhchap-key", flag, err)
	}
	defer file.Close()
	const mostBytes = 4096
	data, err := io.ReadAll(io.LimitReader(file, mostBytes))
	if err == nil {
		_, err = dhchap.ParseSecret(string(data))
	}
	if err != nil {
		return "", fmt.Errorf("%s %s: %w", flag, path, err)
	}
	return string(data), nil
}
