package sidecar

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/control"
	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/nvmeof"
)

// changes is what the API has made of the settings. It is the format of two files.
type changes struct {
	Version  int                    `json:"version"`
	Boot     string                 `json:"boot_id,omitempty"` // during which the file counts
	LogLevel edit                   `json:"log_level,omitzero"`
	Disks    map[string]diskChanges `json:"disks"`
	// Serving has the sections as they were when their disks started. It is no change, and
	// never permanent. With it the next process serves a VM whose section was spoiled meanwhile.
	Serving map[string]servedSection `json:"serving,omitempty"`
}

type servedSection struct {
	Socket   string           `json:"socket"`
	Settings control.Settings `json:"settings"`
}

// diskChanges is never altered in place, so that copies of [changes] can share it.
type diskChanges struct {
	// Replaces is the digest of a section that was removed. An edit of the section brings it back.
	Replaces string           `json:"replaces,omitempty"`
	Added    control.Settings `json:"added,omitempty"` // the settings of a disk that was added
	// The rest holds only while the disk's settings name this volume.
	Volume string          `json:"volume,omitempty"`
	Limits map[string]edit `json:"limits,omitempty"`
	Paths  pathEdits       `json:"paths,omitempty"`
	// PathsOver is the paths of the settings. After an edit of those, an added path may lead
	// to a server that the volume has been copied away from.
	PathsOver string `json:"paths_over,omitempty"`
}

// edit is a value that holds while the settings go on saying Over.
type edit struct {
	Value string `json:"value"`
	Over  string `json:"over"`
}

func (c diskChanges) empty() bool {
	return c.Replaces == "" && c.Added == nil && len(c.Limits)+len(c.Paths) == 0
}

func (c *changes) set(name string, disk diskChanges) {
	if c.Disks[name] = disk; disk.empty() {
		delete(c.Disks, name)
	}
}

func (c changes) clone() changes {
	disks := c.Disks
	c.Disks = map[string]diskChanges{}
	maps.Copy(c.Disks, disks)
	c.Serving = maps.Clone(c.Serving)
	return c
}

func (c changes) equal(other changes) bool {
	return c.LogLevel == other.LogLevel && maps.EqualFunc(c.Disks, other.Disks, diskChanges.equal)
}

func (c diskChanges) equal(other diskChanges) bool {
	return c.Replaces == other.Replaces && maps.EqualFunc(c.Added, other.Added, slices.Equal) &&
		maps.Equal(c.Limits, other.Limits) && maps.Equal(c.Paths, other.Paths)
}

func digest(section control.Settings) string {
	text, _ := json.Marshal(section)
	return fmt.Sprintf("%x", sha256.Sum256(text))
}

func pathsText(urls []nvmeof.URL) string {
	var texts []string
	for _, u := range urls {
		texts = append(texts, u.Endpoint().String())
	}
	slices.Sort(texts)
	return strings.Join(slices.Compact(texts), " ")
}

// under leaves out the limits and paths whose settings have been edited.
func (c diskChanges) under(spec *DiskSpec) diskChanges {
	c.Limits = maps.Clone(c.Limits)
	maps.DeleteFunc(c.Limits, func(key string, e edit) bool { return e.Over != spec.Values[key] })
	if c.PathsOver != pathsText(spec.Targets) {
		c.Paths, c.PathsOver = nil, ""
	}
	return c
}
