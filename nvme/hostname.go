package nvme

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof/dhchap"
)

const (
	uuidNQN = "nqn.2014-08.org.nvmexpress:uuid:"

	hostNQNFile = "etc/nvme/hostnqn"
	hostIDFile  = "etc/nvme/hostid"
)

// nameHost makes the NQN and the ID agree as a pair on every start, since
// targets refuse one ID under two names.
func (s *settings) nameHost(root fs.FS) (err error) {
	s.HostNQN, s.HostID = strings.TrimSpace(s.HostNQN), strings.TrimSpace(s.HostID)
	var idSource string
	if s.HostNQN == "" {
		if s.HostNQN, err = readName(root, hostNQNFile); err == nil && s.HostID == "" {
			s.HostID, err = readName(root, hostIDFile)
			idSource = " in /" + hostIDFile
		}
		if err != nil {
			s.Logger.Warn("going without one of nvme-cli's files, so the target may not know this host; make it readable, or give --hostnqn", zap.Error(err))
		}
	}
	switch {
	case s.HostID != "":
		if s.hostID, err = uuid.Parse(s.HostID); err != nil {
			return fmt.Errorf("the host ID %q%s is no UUID: make one with uuidgen", s.HostID, idSource)
		}
	case s.HostNQN != "":
		if s.hostID, err = uuid.Parse(strings.TrimPrefix(s.HostNQN, uuidNQN)); err != nil {
			s.hostID = uuid.NewSHA1(uuid.NameSpaceURL, []byte(s.HostNQN))
		}
	default:
		// The machine's ID is a secret of sorts, so only a hash of it leaves.
		machine, _ := readName(root, "etc/machine-id")
		name, _ := os.Hostname()
		s.hostID = uuid.NewSHA1(uuid.NameSpaceOID, []byte("vhost-blk-rdma "+cmp.Or(machine, name)))
	}
	s.HostNQN = cmp.Or(s.HostNQN, uuidNQN+s.hostID.String())
	return checkNQN("host", s.HostNQN)
}

// readName returns a file's first line that is neither blank nor a comment. A missing
// file has none.
func readName(root fs.FS, path string) (string, error) {
	data, err := fs.ReadFile(root, path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("read /%s: %w", path, cmp.Or(errors.Unwrap(err), err))
	}
	for line := range strings.Lines(strings.TrimPrefix(string(data), "\ufeff")) {
		if line = strings.TrimSpace(line); line != "" && line[0] != '#' {
			return line, nil
		}
	}
	return "", nil
}

// currentKeys returns what a new connection authenticates with.
func (s *settings) currentKeys() dhchap.Config {
	if s.Secrets != nil {
		host, controller, err := s.Secrets.Read()
		if err == nil {
			err = s.setKeys(host, controller)
		}
		if err != nil {
			s.Logger.Warn("connecting with the keys that were read before", zap.Error(err))
		}
	}
	return *s.keys.Load()
}

func (s *settings) setKeys(host, controller string) (err error) {
	parse := func(whose, text string) (*dhchap.Secret, error) {
		if text == "" {
			return nil, nil
		}
		secret, err := dhchap.ParseSecret(text)
		if err != nil {
			return nil, fmt.Errorf("the %s key: %w", whose, err)
		}
		return &secret, nil
	}
	keys := dhchap.Config{HostNQN: s.HostNQN, SubsystemNQN: s.Subsystem}
	if keys.Host, err = parse("host", host); err != nil {
		return err
	}
	if keys.Controller, err = parse("controller", controller); err != nil {
		return err
	}
	if keys.Controller != nil && keys.Host == nil {
		return errors.New("a controller key needs a host key too: add --dhchap-secret-file")
	}
	s.keys.Store(&keys)
	return nil
}
