package nvme

import (
	"errors"
	"reflect"
)

// DiscoveryRecord is what discovery has shown of the ways to a disk. A host only keeps
// it in its state file, so that the next process can do without the discovery service.
// Every string is a URL.
type DiscoveryRecord struct {
	Targets []string       `json:"targets"` // where discovery began
	Paths   []string       `json:"paths"`   // those that the disk had
	Logs    []DiscoveryLog `json:"logs"`
}

// DiscoveryLog is what one discovery service last listed for the disk.
type DiscoveryLog struct {
	Service   string   `json:"service"`
	Paths     []string `json:"paths,omitempty"`
	Referrals []string `json:"referrals,omitempty"`
}

// LoadDiscovery returns the record in a state file. It is empty if the file has none or
// cannot be used; [Open] reports what is wrong with a file.
func LoadDiscovery(stateFile string) DiscoveryRecord {
	data, err := files{}.Load(stateFile)
	if err != nil {
		return DiscoveryRecord{}
	}
	stored, _ := parseRecord(data)
	return stored.Discovery
}

// StoreDiscovery writes the state file, unless that has r already. The caller must not
// change r afterwards.
func (h *Host) StoreDiscovery(r DiscoveryRecord) error {
	return h.saveUnless(func(stored record) bool {
		h.discovery = r
		return reflect.DeepEqual(stored.Discovery, r)
	})
}

// MaxPaths is the most paths that a disk has at a time.
const MaxPaths = maxPaths

// ErrUnreachable matches the error of an [Open] in which no path connected, so that
// other paths may be worth a try.
var ErrUnreachable = errors.New("no path leads to the namespace")

type unreachable struct{ problems error }

func (u unreachable) Error() string   { return u.problems.Error() }
func (u unreachable) Unwrap() []error { return []error{u.problems, ErrUnreachable} }
