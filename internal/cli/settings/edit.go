package settings

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// Edit gives some keys of a disk other values in a settings file, and turns their old lines
// into comments. A key with no value is only removed. section is empty for a file that has none.
func Edit(path, section string, values map[string][]string) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	data, err := readLimited(path)
	if err != nil {
		return err
	}
	lines, err := splitLines(path, data)
	if err == nil {
		lines, err = editLines(lines, section, values)
	}
	if err != nil {
		return err
	}
	end := "\n"
	if strings.Contains(string(data), "\r\n") {
		end = "\r\n"
	}
	return replaceFile(path, strings.Join(lines, end))
}

func editLines(lines []string, section string, values map[string][]string) ([]string, error) {
	var fresh []string
	for _, key := range slices.Backward(slices.Sorted(maps.Keys(values))) {
		for _, value := range values[key] {
			line, err := formatLine(key, value)
			if err != nil {
				return nil, err
			}
			fresh = append(fresh, line)
		}
	}
	inside, last := section == "", -1
	for i, line := range lines {
		switch line = trim(line); {
		case line == "" || line[0] == '#' || line[0] == ';':
		case line[0] == '[':
			inside = section != "" && parseHeader(line, "").Name == section
		case inside:
			e, _ := parseLine(line)
			if _, edited := values[flagName(e.key)]; edited {
				lines[i], last = "# before the move: "+line, i
			}
		}
	}
	if last < 0 {
		return nil, errors.New("it does not name the disk's storage")
	}
	return slices.Insert(lines, last+1, fresh...), nil
}

// formatLine uses quotes only if the value needs them.
func formatLine(key, value string) (string, error) {
	for _, q := range append([][2]string{{}}, quotes...) {
		line := key + " = " + q[0] + value + q[1]
		if e, err := parseLine(line); err == nil && e.value == value && !strings.ContainsAny(value, "\r\n") {
			return line, nil
		}
	}
	return "", fmt.Errorf("a settings file cannot hold %q", value)
}

// replaceFile is atomic and durable, and keeps the owner and the mode.
func replaceFile(path, text string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+"-")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	owner := info.Sys().(*syscall.Stat_t)
	_, err = draft.WriteString(text)
	if err := errors.Join(err, draft.Chown(int(owner.Uid), int(owner.Gid)), draft.Chmod(info.Mode()), draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := os.Rename(draft.Name(), path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
