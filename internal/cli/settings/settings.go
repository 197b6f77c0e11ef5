// Package settings fills in flags from the environment and from a settings file.
//
// A flag on the command line beats a variable, which beats the file. A list is
// taken whole from the first of these that has it. A [Section] of the file beats all three.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

const (
	// Prefix starts the name of each variable.
	Prefix = "VHOST_BLK_RDMA_"
	// FileFlag is the flag that names the file.
	FileFlag = "config"
)

// The words for the value of a switch.
var (
	yes = []string{"true", "yes", "y", "on", "1"}
	no  = []string{"false", "no", "n", "off", "0"}
)

// Variable is the name of a flag in the environment.
func Variable(flag string) string {
	return Prefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// Source is the environment and the settings file, as they were at one time.
type Source struct {
	variables []entry
	file      file
}

// Load sets the flags that the command line left alone, from environ (as
// os.Environ gives it) and then from the file that [FileFlag] names, if any.
func Load(fs *pflag.FlagSet, environ []string) (s Source, err error) {
	if s.variables, err = fromEnvironment(fs, environ); err != nil {
		return s, err
	}
	if err := apply(fs, s.variables, Variable); err != nil {
		return s, err
	}
	name := fs.Lookup(FileFlag)
	if name == nil || !name.Changed {
		return s, nil
	}
	if name.Value.String() == "" {
		return s, fmt.Errorf("--%s needs the name of a file", FileFlag)
	}
	if s.file, err = readFile(name.Value.String()); err != nil {
		return s, err
	}
	return s, applyFile(fs, s.file.entries)
}

// Fill does to another set of the same flags what Load did.
func (s Source) Fill(fs *pflag.FlagSet) error {
	return cmp.Or(apply(fs, s.variables, Variable), applyFile(fs, s.file.entries))
}

// Sections are those of the file, in its order.
func (s Source) Sections() []Section { return s.file.sections }

func applyFile(fs *pflag.FlagSet, entries []entry) error {
	for _, e := range entries {
		if flagName(e.key) == FileFlag {
			return fmt.Errorf("%s: one settings file cannot name another; copy its lines here", e.where)
		}
		if word, found := swallowed(fs, e); found && fs.Lookup(flagName(e.key)) != nil {
			return fmt.Errorf("%s: %.64q would become part of the value of %s; give each setting its own line, or put the value in quotes", e.where, word, flagName(e.key))
		}
	}
	return apply(fs, entries, func(flag string) string { return flag })
}

func fromEnvironment(fs *pflag.FlagSet, environ []string) (entries []entry, err error) {
	for _, variable := range environ {
		name, value, _ := strings.Cut(variable, "=")
		// Build scripts and container images name a release this way.
		if value = trim(value); !strings.HasPrefix(name, Prefix) || value == "" || name == Prefix+"VERSION" {
			continue
		}
		if word, found := swallowed(fs, entry{key: name, value: value}); found {
			return nil, fmt.Errorf("environment: %.64q would become part of the value of %s; give each setting its own variable, or put this value in quotes in a settings file", word, name)
		}
		values := []string{value}
		if f := fs.Lookup(flagName(name)); f != nil && repeatable(f) && !strings.HasSuffix(f.Value.Type(), "Slice") {
			values = strings.Fields(value)
		}
		for _, value := range values {
			entries = append(entries, entry{where: "environment", key: name, value: value})
		}
	}
	return entries, nil
}

func flagName(key string) string {
	key = strings.TrimPrefix(strings.ToUpper(key), Prefix)
	return strings.TrimLeft(strings.ToLower(strings.ReplaceAll(key, "_", "-")), "-")
}

func repeatable(f *pflag.Flag) bool {
	_, ok := f.Value.(pflag.SliceValue)
	return ok
}

// apply sets flags from one source. spell writes a flag's name as that source does.
func apply(fs *pflag.FlagSet, entries []entry, spell func(flag string) string) error {
	first := map[string]entry{}
	for _, e := range entries {
		f := fs.Lookup(flagName(e.key))
		if f == nil {
			if hint := URLHint(e.key); hint != "" {
				return fmt.Errorf("%s: unknown key %q; %s", e.where, e.key, hint)
			}
			nearest, _ := Nearest(flagName(e.key), Names(fs))
			return fmt.Errorf("%s: unknown key %.64q; the nearest known key is %s", e.where, e.key, spell(nearest))
		}
		earlier, seen := first[f.Name]
		switch {
		case !seen && f.Changed:
			continue // a stronger source has it
		case !seen:
			first[f.Name] = e
		case e.value == earlier.value && e.bare == earlier.bare:
			continue
		case !repeatable(f):
			return fmt.Errorf("%s: %s has another value at %s; keep one of them", e.where, spell(f.Name), earlier.where)
		}
		if err := set(fs, f, e); err != nil {
			return fmt.Errorf("%s: %s: %w", e.where, spell(f.Name), err)
		}
	}
	return nil
}

func set(fs *pflag.FlagSet, f *pflag.Flag, e entry) error {
	value := e.value
	switch word := strings.ToLower(value); {
	case e.bare && f.NoOptDefVal != "":
		value = f.NoOptDefVal
	case e.bare, value == "" && f.Value.Type() != "string":
		return errors.New("the value is missing; give one, or remove the line")
	case f.Value.Type() != "bool":
	case slices.Contains(yes, word):
		value = "true"
	case slices.Contains(no, word):
		value = "false"
	default:
		return fmt.Errorf("write yes or no, not %q", value)
	}
	return Reason(fs.Set(f.Name, value))
}

// Names lists the flags that are not hidden.
func Names(fs *pflag.FlagSet) (names []string) {
	fs.VisitAll(func(f *pflag.Flag) {
		if !f.Hidden {
			names = append(names, f.Name)
		}
	})
	return names
}

// Reason says why a flag refused a value, in a user's words and without the
// flag's name. Other errors pass through.
func Reason(err error) error {
	var invalid *pflag.InvalidValueError
	if !errors.As(err, &invalid) {
		return err
	}
	value, kind := invalid.GetValue(), invalid.GetFlag().Value.Type()
	switch reason := invalid.Unwrap(); {
	case kind == "bool":
		return fmt.Errorf("write true or false, not %q", value)
	case strings.HasPrefix(kind, "int"), strings.HasPrefix(kind, "uint"):
		return fmt.Errorf("%q is not a whole number in its range", value)
	case strings.Contains(reason.Error(), strings.TrimSpace(value)) && len(value) > 1:
		return reason
	default:
		return fmt.Errorf("%.200q is not valid: %w", value, reason)
	}
}
