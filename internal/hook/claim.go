package hook

import (
	"context"
	"errors"
	"fmt"
	"html"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/qemu"
)

// A domain claims a sidecar's name with a link, NAME.pid, to its own pid file. Only one
// domain can create that link, and the sidecar reads it to tell its QEMU from others.
// NAME.lock lets one command at a time change the domain's disks.
const (
	claimSuffix = ".pid"
	lockSuffix  = ".lock"

	pollInterval = 100 * time.Millisecond
)

// libvirt escapes a domain's name for XML when it names the pid file.
var pidFileEscapes = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", `"`, "&quot;", "'", "&apos;")

func (h Host) pidFile(domain string) string {
	return filepath.Join(h.PIDDir, pidFileEscapes.Replace(domain)+".pid")
}

// claimant returns the domain that has claimed a name, or "".
func (h Host) claimant(name string) string {
	file, err := os.Readlink(filepath.Join(h.Dir, name+claimSuffix))
	if err != nil {
		return ""
	}
	return html.UnescapeString(strings.TrimSuffix(filepath.Base(file), ".pid"))
}

func (h Host) claim(name, domain string) error {
	switch err := os.Symlink(h.pidFile(domain), filepath.Join(h.Dir, name+claimSuffix)); {
	case errors.Is(err, fs.ErrExist):
		other := h.claimant(name)
		return fmt.Errorf("the sidecar %s already serves the domain %q; give this domain a sidecar name and volumes of its own, or if that domain does not run, clear it with: vhost-blk-rdma hook -- %s release",
			name, other, qemu.ShellQuote(other))
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%s is missing; run systemd-tmpfiles --create vhost-blk-rdma.conf", h.Dir)
	case errors.Is(err, fs.ErrPermission):
		return errors.New("only root can start a domain's sidecar; define the domain in qemu:///system")
	case err != nil:
		return err
	}
	return os.WriteFile(filepath.Join(h.Dir, name+lockSuffix), nil, 0o600)
}

// claimedBy lists a domain's sidecars. It goes by the owner of the link too, since a
// user's own libvirt runs the hook as well, and may have a domain of the same name.
func (h Host) claimedBy(domain string) (names []string) {
	entries, _ := os.ReadDir(h.Dir)
	for _, entry := range entries {
		var link unix.Stat_t
		name, ok := strings.CutSuffix(entry.Name(), claimSuffix)
		if ok && h.claimant(name) == domain && unix.Lstat(filepath.Join(h.Dir, entry.Name()), &link) == nil && int(link.Uid) == os.Geteuid() {
			names = append(names, name)
		}
	}
	return names
}

func (h Host) unclaim(name string) error {
	for _, suffix := range []string{lockSuffix, claimSuffix} {
		if err := os.Remove(filepath.Join(h.Dir, name+suffix)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// lock waits until no other command is changing the disks of a running domain.
func (h Host) lock(ctx context.Context, name, domain string) (unlock func(), err error) {
	if h.claimant(name) != domain {
		return nil, fmt.Errorf("the hook has not started the sidecar %s for the domain %s; shut the domain down and start it", name, domain)
	}
	file, err := os.Open(filepath.Join(h.Dir, name+lockSuffix))
	if errors.Is(err, fs.ErrPermission) {
		return nil, errors.New("only root can change the disks of a domain's sidecar; use sudo")
	} else if err != nil {
		return nil, err
	}
	for unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		select {
		case <-ctx.Done():
			file.Close()
			return nil, fmt.Errorf("another command is changing the disks of the domain %s; try again when it has finished", domain)
		case <-time.After(pollInterval):
		}
	}
	return func() { file.Close() }, nil
}
