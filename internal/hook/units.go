package hook

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"
)

// unitLimit is longer than systemd's own limits on waiting for the network and on
// stopping a service, so it ends only a wait for a systemd that is stuck.
const unitLimit = 3 * time.Minute

func sidecarUnit(name string) string { return "vhost-blk-rdma-vm@" + name }

func userUnit(name string) string { return "vhost-blk-rdma-vm-user@" + name }

func startUnits(ctx context.Context, name string) error {
	began := time.Now()
	_, err := command(ctx, "systemctl", "start", sidecarUnit(name))
	if err == nil {
		return nil
	}
	if last := lastLogLine(ctx, name, began); last != "" {
		err = errors.New(last)
	}
	return fmt.Errorf("%s did not start: %w", sidecarUnit(name), err)
}

// lastLogLine returns what the sidecar said before it exited, if anything.
func lastLogLine(ctx context.Context, name string, since time.Time) string {
	_, _ = command(ctx, "journalctl", "--sync")
	line, _ := command(ctx, "journalctl", "--quiet", "--output=cat", "--lines=1", "--identifier="+sidecarUnit(name), fmt.Sprint("--since=@", since.Unix()))
	return strings.TrimPrefix(line, "vhost-blk-rdma: ")
}

// stopUnits orders the two stops itself. At the host's shutdown, systemd would have them
// wait for libvirt-guests, which waits for the domain's end, and so for this hook.
func stopUnits(ctx context.Context, name string) error {
	for _, unit := range []string{sidecarUnit(name), userUnit(name)} {
		if _, err := command(ctx, "systemctl", "stop", "--job-mode=ignore-dependencies", unit); err != nil && !notLoaded(err) {
			return fmt.Errorf("stop %s: %w", unit, err)
		}
	}
	// systemd lists a unit that failed until it is told this. It refuses for any other.
	_, _ = command(ctx, "systemctl", "reset-failed", sidecarUnit(name), userUnit(name))
	return nil
}

// commandError is a program's failure, in the words that it printed.
type commandError struct{ *exec.ExitError }

func (e commandError) Error() string {
	if text := strings.Join(strings.Fields(string(e.Stderr)), " "); text != "" {
		return text
	}
	return e.ExitError.Error()
}

// notLoaded knows systemctl's exit code for a unit that is not installed.
func notLoaded(err error) bool {
	var failure commandError
	return errors.As(err, &failure) && failure.ExitCode() == 5
}

func command(ctx context.Context, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, unitLimit)
	defer cancel()
	out, err := exec.CommandContext(ctx, program, args...).Output()
	var exit *exec.ExitError
	switch {
	case err != nil && ctx.Err() != nil:
		return "", fmt.Errorf("%s did not finish in time; see systemctl list-jobs", program)
	case errors.As(err, &exit):
		return "", commandError{exit}
	}
	return strings.TrimSpace(string(out)), err
}
