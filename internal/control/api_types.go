package control

import (
	"encoding/json"
	"errors"
	"time"
)

// These types are the bodies of the API, which openapi.yaml describes.

// SidecarInfo describes the process.
type SidecarInfo struct {
	Name     string `json:"name"`
	PID      int    `json:"pid"`
	Version  string `json:"version"`
	LogLevel string `json:"log_level"`
	Disks    int    `json:"disks"`
	MaxDisks int    `json:"max_disks"`
	// SettingsFile is an absolute path, or empty.
	SettingsFile string `json:"settings_file"`
}

// SidecarChange is what to alter in the process. Empty fields alter nothing.
type SidecarChange struct {
	LogLevel  string `json:"log_level,omitempty"`
	Reload    bool   `json:"reload,omitempty"`    // of the settings file, before the rest
	Permanent bool   `json:"permanent,omitempty"` // keep the log level
}

// The values of [DiskInfo.Origin].
const (
	OriginSettings = "settings" // the command line or the settings file
	OriginAPI      = "api"
)

// DiskInfo describes one disk.
type DiskInfo struct {
	Name   string `json:"name"`
	Socket string `json:"socket"`
	Origin string `json:"origin"`
	// Permanent says that the disk would be as it is now after a reboot of the host.
	Permanent bool     `json:"permanent"`
	Settings  Settings `json:"settings"` // its own, without the defaults
	Status    Status   `json:"status"`
}

// NewDisk is a disk to add.
type NewDisk struct {
	Settings  Settings `json:"settings"`
	Permanent bool     `json:"permanent,omitempty"`
}

// Removal says how to remove a disk.
type Removal struct {
	Force     bool // even from under a VM
	Permanent bool // a disk of the settings file stays away after a restart
}

// Settings has a disk's settings by the names of their flags.
type Settings map[string]Setting

// Setting is the values of one key. Only a key that can be repeated has several.
type Setting []string

// UnmarshalJSON takes a string, a number, a boolean, or a list of strings.
func (s *Setting) UnmarshalJSON(data []byte) error {
	var value any
	if err := json.Unmarshal(data, &value); err != nil {
		return err
	}
	switch value := value.(type) {
	case string:
		*s = Setting{value}
	case float64, bool:
		*s = Setting{string(data)}
	case []any:
		return json.Unmarshal(data, (*[]string)(s))
	default:
		return errors.New("a setting is a string, a number, a boolean or a list of strings")
	}
	return nil
}

// The values of [Event.Type].
const (
	EventState   = "state" // at the start of a stream, and when a disk's condition changes
	EventAdded   = "added"
	EventChanged = "changed"
	EventRemoved = "removed"
	EventJob     = "job" // when a job starts, changes its phase or ends
)

// Event is one line of the event stream.
type Event struct {
	Time   time.Time `json:"time"`
	Type   string    `json:"type"`
	Disk   string    `json:"disk"`
	Status *Status   `json:"status,omitempty"` // of a state event
	Job    *Job      `json:"job,omitempty"`    // of a job event
}
