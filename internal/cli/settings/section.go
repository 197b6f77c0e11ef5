package settings

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// maxName leaves room for two names and a folder in a socket's path.
const maxName = 64

var (
	validName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]*$`)
	// header takes [disk NAME], and the same as git or TOML would have it.
	header = regexp.MustCompile(`(?i)^\[\s*disk(?:\s*[.:]\s*|\s+)["'“‘]?(.*?)["'”’]?\s*\]\s*(?:[#;].*)?$`)
)

// CheckName refuses a name for a disk or a sidecar that would not do in a file's name.
func CheckName(name string) error {
	if len(name) > maxName || !validName.MatchString(name) {
		return fmt.Errorf("%.80q is not a name: use up to %d letters, digits, - _ and ., and start with a letter or a digit", name, maxName)
	}
	return nil
}

// Section is the settings of one disk among several.
type Section struct {
	Name  string // empty if its header is wrong
	Where string // its header's file and line
	// Err is the first mistake in its text.
	Err     error
	entries []entry
}

// NewSection makes a section of settings that come from no file.
func NewSection(name string, values map[string][]string) Section {
	s := Section{Name: name, Where: "disk " + name, Err: CheckName(name)}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if len(values[key]) == 0 {
			s.add(entry{where: s.Where, key: key}, nil)
		}
		for _, value := range values[key] {
			s.add(entry{where: s.Where, key: key, value: value, quoted: true}, nil)
		}
	}
	return s
}

func parseHeader(line, where string) Section {
	match := header.FindStringSubmatch(strings.Join(strings.FieldsFunc(line, blank), " "))
	if match == nil {
		return Section{Where: where, Err: fmt.Errorf("%s: %.80q starts no disk; write [disk NAME] on a line of its own", where, line)}
	}
	if err := CheckName(match[1]); err != nil {
		return Section{Where: where, Err: fmt.Errorf("%s: %w", where, err)}
	}
	return Section{Name: match[1], Where: where}
}

func (s *Section) add(e entry, err error) {
	if s.Err = cmp.Or(s.Err, err); err == nil {
		s.entries = append(s.entries, e)
	}
}

// refuseDuplicates serves neither of two sections with one name, since either may be the wrong volume.
func refuseDuplicates(all []Section) (sections []Section) {
	for _, s := range all {
		if i := slices.IndexFunc(sections, func(first Section) bool { return s.Name != "" && first.Name == s.Name }); i >= 0 {
			sections[i].Err = fmt.Errorf("%s: the disk %s has another section at %s; rename one, or join them", s.Where, s.Name, sections[i].Where)
		} else {
			sections = append(sections, s)
		}
	}
	return sections
}

// Values has the section's settings by the names of their flags.
func (s Section) Values() map[string][]string {
	values := map[string][]string{}
	for _, e := range s.entries {
		if e.bare {
			e.value = "true"
		}
		values[flagName(e.key)] = append(values[flagName(e.key)], e.value)
	}
	return values
}

// Apply sets the section's flags, over whatever has set them before. It refuses those for
// which sidecarWide is true.
func (s Section) Apply(fs *pflag.FlagSet, sidecarWide func(flag string) bool) error {
	if s.Err != nil {
		return s.Err
	}
	for _, e := range s.entries {
		f := fs.Lookup(flagName(e.key))
		if f != nil && sidecarWide(f.Name) {
			return fmt.Errorf("%s: %s holds for all of a sidecar's disks; set it above the first section of the settings file", e.where, f.Name)
		} else if f != nil {
			f.Changed = false
		}
	}
	return applyFile(fs, s.entries)
}
