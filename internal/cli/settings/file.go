package settings

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// maxFile keeps a disk image that was named by mistake from being read.
	maxFile = 1 << 20
	// maxSettings bounds the lines that are not comments, each word of which may be
	// compared with the name of every flag.
	maxSettings = 64 << 10
)

// entry is one setting, as it was written.
type entry struct {
	where      string // "FILE:LINE", or the variable's name
	key, value string
	bare       bool // the key stood alone
	quoted     bool // the value stood in quotes
}

// file is a settings file: the keys above the sections, and then those.
type file struct {
	entries  []entry
	sections []Section
}

func readFile(path string) (file, error) {
	data, err := readLimited(path)
	if failure := new(fs.PathError); errors.As(err, &failure) {
		return file{}, fmt.Errorf("cannot read the settings file %s: %w; check the path and its permissions", path, failure.Err)
	} else if err != nil {
		return file{}, err
	}
	return parse(path, data)
}

func readLimited(path string) ([]byte, error) {
	// Look first: opening a FIFO or a terminal can block, or has effects.
	if info, err := os.Stat(path); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file; put the settings in one, or give them as flags or variables", path)
	}
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFile+1))
	if len(data) > maxFile {
		return nil, fmt.Errorf("%s is over 1 MiB, so it is no settings file; for a disk image use --blk-file", path)
	}
	return data, err
}

func splitLines(name string, data []byte) ([]string, error) {
	// A byte-order mark chooses the encoding. Without one, bytes stay as they
	// are, since file names need not be UTF-8.
	data, _, err := transform.Bytes(textunicode.BOMOverride(encoding.Nop.NewDecoder()), data)
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimRight(string(data), "\x1a"))
	if err != nil || strings.ContainsRune(text, 0) {
		return nil, fmt.Errorf("%s is not a text file; save it as UTF-8", name)
	}
	return strings.Split(text, "\n"), nil
}

// parse blames a bad line in a section on that section alone.
func parse(name string, data []byte) (f file, err error) {
	lines, err := splitLines(name, data)
	if err != nil {
		return f, err
	}
	size := 0
	for i, line := range lines {
		if line = trim(line); line == "" || line[0] == '#' || line[0] == ';' {
			continue
		}
		if size += len(line); size > maxSettings {
			return f, fmt.Errorf("%s:%d: the settings come to over 64 KiB; check that this is the right file", name, i+1)
		}
		where := fmt.Sprintf("%s:%d", name, i+1)
		if line[0] == '[' {
			f.sections = append(f.sections, parseHeader(line, where))
			continue
		}
		e, err := parseLine(line)
		if e.where = where; err != nil {
			err = fmt.Errorf("%s: %w", where, err)
		}
		switch n := len(f.sections); {
		case n > 0:
			f.sections[n-1].add(e, err)
		case err != nil:
			return f, err
		default:
			f.entries = append(f.entries, e)
		}
	}
	f.sections = refuseDuplicates(f.sections)
	return f, nil
}

// blank includes the invisible characters that come with pasted text.
func blank(r rune) bool { return unicode.IsSpace(r) || r == '\u200b' || r == '\ufeff' }

func trim(s string) string { return strings.TrimFunc(s, blank) }

// parseLine takes "key = value", and the same as a shell, YAML or a command line
// would have it.
func parseLine(line string) (e entry, err error) {
	if rest, ok := strings.CutPrefix(line, "export"); ok && strings.TrimLeftFunc(rest, blank) != rest {
		line = trim(rest)
	}
	end := strings.IndexFunc(line, func(r rune) bool { return r == '=' || r == ':' || blank(r) })
	if end < 0 {
		return entry{key: line, bare: true}, nil
	}
	if end == 0 {
		return e, errors.New("the key is missing; write key = value")
	}
	e.key = line[:end]
	rest := trim(line[end:])
	switch {
	case strings.HasPrefix(rest, "://"):
		return e, errors.New("a URL needs its key; write target = URL")
	case rest[0] == '=' || rest[0] == ':':
		rest = rest[1:]
	case rest[0] == '#' || rest[0] == ';':
		return entry{key: e.key, bare: true}, nil
	default:
		rest = " " + rest
	}
	e.value, e.quoted, err = parseValue(rest)
	return e, err
}

// quotes pairs each opening mark with its closing one. Word processors and web
// pages turn the plain ones into the curly ones.
var quotes = [][2]string{{`"`, `"`}, {`'`, `'`}, {"“", "”"}, {"‘", "’"}}

// parseValue removes quotes and a comment. There are no escapes.
func parseValue(text string) (value string, quoted bool, err error) {
	for _, q := range quotes {
		inside, quoted := strings.CutPrefix(trim(text), q[0])
		if !quoted {
			continue
		}
		value, after, closed := strings.Cut(inside, q[1])
		if !closed {
			return "", true, fmt.Errorf("the closing %s is missing", q[1])
		}
		if after = trim(after); after != "" && after[0] != '#' && after[0] != ';' {
			return "", true, errors.New("text follows the closing quote; give one value to a line, and put one with quotes in it between the other kind")
		}
		return value, true, nil
	}
	afterBlank := false
	for i, r := range text {
		if afterBlank && (r == '#' || r == ';') {
			text = text[:i]
			break
		}
		afterBlank = blank(r)
	}
	if text = trim(text); strings.HasSuffix(text, ` \`) {
		return "", false, errors.New(`a line cannot be continued; remove the \ at its end`)
	}
	return text, false, nil
}
