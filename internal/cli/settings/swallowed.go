package settings

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// option matches a word that is written as an option, and captures its name.
// Word processors turn two hyphens into a dash.
var option = regexp.MustCompile(`^(?:--?|–|—)([A-Za-z][\w-]*)(?:=|$)`)

// swallowed finds a second setting in the value of e. Values may have spaces,
// so text counts as one only if it has both the name and the form of a setting.
func swallowed(fs *pflag.FlagSet, e entry) (word string, found bool) {
	if e.quoted {
		return "", false
	}
	words := strings.FieldsFunc(e.value, func(r rune) bool { return blank(r) || r == ',' || r == ';' })
	for i, word := range words {
		if match := option.FindStringSubmatch(word); match != nil {
			name := flagName(match[1])
			_, near := Nearest(name, Names(fs))
			// On a line that is pasted from a command, any option is one.
			pasted := i > 0 && strings.HasPrefix(e.key, "-")
			if pasted || fs.Lookup(name) != nil || near && len(name) > 3 || i > 0 && URLHint(name) != "" {
				return word, true
			}
		} else if isKey(fs, word, words[i+1:], i == 0) {
			return word, true
		}
	}
	return "", false
}

// isKey tells whether word starts a setting, given the words that follow it.
func isKey(fs *pflag.FlagSet, word string, rest []string, first bool) bool {
	name, _, assigned := strings.Cut(word, "=")
	name, colon := strings.CutSuffix(name, ":")
	f := fs.Lookup(flagName(name))
	switch {
	case f == nil:
		return false
	case assigned, len(rest) > 0 && rest[0][0] == '=', colon && !first:
		return true
	case first, !strings.Contains(f.Name, "-"):
		return false // a plain word, as in "my target disk"
	case f.Value.Type() == "bool":
		return len(rest) == 0 || len(rest) == 1 && slices.Contains(slices.Concat(yes, no), strings.ToLower(rest[0]))
	}
	return len(rest) == 1
}

// CheckArguments refuses a command line on which one flag would become the value
// of another: after an empty shell variable, or with two flags in one argument.
func CheckArguments(fs *pflag.FlagSet, args []string) error {
	lookup := func(word string) *pflag.Flag {
		name, _, _ := strings.Cut(word, "=")
		if name, long := strings.CutPrefix(name, "--"); long {
			return fs.Lookup(name)
		}
		return nil
	}
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		f := lookup(args[i])
		if f == nil {
			continue
		}
		_, value, joined := strings.Cut(args[i], "=")
		if !joined && f.NoOptDefVal == "" && i+1 < len(args) {
			i++
			value = args[i]
		}
		for n, word := range strings.Fields(value) {
			switch other := lookup(word); {
			case other == nil:
			case n > 0:
				return fmt.Errorf("the value of --%s has the flag --%s in it; pass each flag as an argument of its own", f.Name, other.Name)
			case !joined:
				return fmt.Errorf("--%s needs a value, and is followed by the flag --%s; give it one, or leave it out", f.Name, other.Name)
			}
		}
	}
	return nil
}
