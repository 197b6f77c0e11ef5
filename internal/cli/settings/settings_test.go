package settings

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unicode/utf16"

	"github.com/spf13/pflag"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/cli/units"
)

// load returns the values of the flags as one line.
func load(t *testing.T, file string, environ []string, args ...string) (string, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	if err := os.WriteFile("d.conf", []byte(file), 0o600); err != nil {
		t.Fatal(err)
	}
	fs := pflag.NewFlagSet("", pflag.ContinueOnError)
	fs.String(FileFlag, "", "")
	socket, serial := fs.String("socket-path", "", ""), fs.String("serial", "", "")
	targets, readOnly, workers := fs.StringArray("target", nil, ""), fs.Bool("read-only", false, ""), fs.Int("workers", 0, "")
	var budget units.Size
	fs.Var(&budget, "pin-budget", "")
	if err := fs.Parse(args); err != nil {
		t.Fatal(err)
	}
	_, err := Load(fs, append([]string{"HOME=/", Prefix + "VERSION=1.2", Prefix + "CONFIG=d.conf"}, environ...))
	return fmt.Sprintf("%s|%s|%q|%t|%d|%v", *socket, *serial, *targets, *readOnly, *workers, budget), err
}

const (
	sample = "socket-path = /run/a b.sock\nserial = é,#1\ntarget = nvme+rdma://h/nqn.x:a\ntarget = nvme+tcp://[::1]/nqn.x:a\nread-only = true\nworkers = 2\npin-budget = 1G\n"
	loaded = `/run/a b.sock|é,#1|["nvme+rdma://h/nqn.x:a" "nvme+tcp://[::1]/nqn.x:a"]|true|2|1GiB`
)

// eachLine rewrites the sample's lines from their keys and values.
func eachLine(format string, key func(string) string) (text string) {
	for line := range strings.Lines(sample) {
		k, v, _ := strings.Cut(strings.TrimSpace(line), " = ")
		text += fmt.Sprintf(format, key(k), v)
	}
	return text
}

func asUTF16(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func TestFormsOfOneFile(t *testing.T) {
	same := func(key string) string { return key }
	for name, text := range map[string]string{
		"plain":           sample,
		"CRLF":            eachLine("%s = %s\r\n", same),
		"CR":              eachLine("%s = %s\r", same),
		"byte-order mark": "\ufeff" + sample,
		"UTF-16 LE":       asUTF16(binary.LittleEndian, eachLine("%s = %s\r\n", same)),
		"UTF-16 BE":       asUTF16(binary.BigEndian, sample),
		"no last newline": strings.TrimSpace(sample),
		"comments":        eachLine("# workers = 9\n\n  ; it's so\n%s = %s  # that's why\n", same),
		"double quotes":   eachLine("%s = \"%s\" # why\n", same),
		"single quotes":   eachLine("%s='%s'\n", same),
		"curly quotes":    eachLine("%s = “%s”\n", same),
		"stray spaces":    eachLine(" \t%s\u00a0 =\t%s \u200b\n", same),
		"capitals":        eachLine("%s=%s\n", strings.ToUpper),
		"shell":           eachLine("export %s=\"%s\"\n", Variable),
		"YAML":            eachLine("%s: %s\n", same),
		"command line":    eachLine("--%s %s\n", same),
		"bare switch":     strings.Replace(sample, "read-only = true", "read-only # so", 1),
		"yes":             strings.Replace(sample, "true", "Yes", 1),
		"a line twice":    sample + "workers = 2\ntarget = nvme+rdma://h/nqn.x:a\n",
	} {
		if got, err := load(t, text, nil); err != nil || got != loaded {
			t.Errorf("%s: got %s, %v\nwant %s", name, got, err, loaded)
		}
	}
}

func TestValuesStayText(t *testing.T) {
	for written, want := range map[string]string{
		`" a # b "`: " a # b ", `'say "x"'`: `say "x"`, `a\tb$HOME`: `a\tb$HOME`, `<a=b>`: "<a=b>", `it's`: "it's", "\xe9": "\xe9", `""`: "", `# none`: "",
	} {
		if got, err := load(t, "serial = "+written, nil); err != nil || strings.Split(got, "|")[1] != want {
			t.Errorf("%s: got %s, %v; want %s", written, got, err, want)
		}
	}
}

func TestFlagBeatsVariableBeatsFile(t *testing.T) {
	environ := []string{Variable("workers") + "=3", Variable("serial") + "=env\r", Variable("target") + "=a  b", Variable("pin-budget") + "=", Variable("read-only") + "=off"}
	const want = `/run/a b.sock|env|["a" "b"]|false|4|1GiB`
	if got, err := load(t, sample, environ, "--workers=4"); err != nil || got != want {
		t.Errorf("got %s, %v\nwant %s", got, err, want)
	}
}

func TestErrors(t *testing.T) {
	for text, want := range map[string]string{
		"\r\n# x\r\nsoket_path = /a":            `d.conf:3: unknown key "soket_path"; the nearest known key is socket-path`,
		"readonly":                              `d.conf:1: unknown key "readonly"; the nearest known key is read-only`,
		"workers = 1\nWORKERS = 2":              "d.conf:2: workers has another value at d.conf:1",
		"workers = many":                        `d.conf:1: workers: "many" is not a whole number`,
		"pin-budget = 1,5G":                     `d.conf:1: pin-budget: "1,5G" is not a size`,
		"read-only = maybe":                     `d.conf:1: read-only: write yes or no, not "maybe"`,
		"read-only =":                           "d.conf:1: read-only: the value is missing",
		"serial":                                "d.conf:1: serial: the value is missing",
		`serial = "a`:                           `d.conf:1: the closing " is missing`,
		`target = "a" "b"`:                      "d.conf:1: text follows the closing quote",
		`--serial a \`:                          "d.conf:1: a line cannot be continued",
		"= 1":                                   "d.conf:1: the key is missing",
		"nvme+rdma://h/nqn":                     "d.conf:1: a URL needs its key",
		"config = other.conf":                   "d.conf:1: one settings file cannot name another",
		"\x00\x01":                              "d.conf is not a text file",
		strings.Repeat("serial = -a\n", 10_000): "d.conf:5958: the settings come to over 64 KiB",
		strings.Repeat("#", maxFile+1):          "d.conf is over 1 MiB",
	} {
		if _, err := load(t, text, nil); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%.40q: got %v, want %s", text, err, want)
		}
	}
	if _, err := load(t, "", []string{Prefix + "WORKER=1"}); err == nil || !strings.HasSuffix(err.Error(), Variable("workers")) {
		t.Errorf("mistyped variable: %v", err)
	}
	missing := filepath.Join(t.TempDir(), "missing")
	if _, err := load(t, "", nil, "--config", missing); err == nil || !strings.Contains(err.Error(), missing+": no such file") {
		t.Errorf("missing file: %v", err)
	}
}

func TestOnlyARegularFileIsRead(t *testing.T) {
	dir := t.TempDir()
	if err := syscall.Mkfifo(dir+"/fifo", 0o600); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{dir + "/fifo", "/dev/zero", dir} {
		if _, err := readFile(path); err == nil || !strings.Contains(err.Error(), "not a regular file") {
			t.Errorf("%s: got %v", path, err)
		}
	}
}

func TestASecondSettingOnALineIsRefused(t *testing.T) {
	for _, line := range []string{
		"--serial=a --read-only", "--serial a --workers 2", "--serial --read-only", "serial = a --read-only", "serial = a -read-only",
		"serial = a --readonly", "serial = a –read-only", "--serial=a --nr-io-queues=4", "--serial=a -i 4", "serial = a --traddr=h",
		"serial=a read-only=yes", "serial = a\tREAD_ONLY = yes", "serial=a,read-only=on", "serial=a;workers=2", "serial= workers=2",
		"serial: a, read-only: true", "serial = a read-only", "serial a read-only Yes", "serial a pin-budget 1G",
		"export " + Variable("serial") + "=a " + Variable("read-only") + "=1", "--read-only --serial=a",
	} {
		// A flag that beats the first setting must not hide the second.
		for _, args := range [][]string{nil, {"--serial=b"}} {
			if got, err := load(t, "\n"+line, nil, args...); err == nil || !strings.HasPrefix(err.Error(), "d.conf:2: ") || !strings.Contains(err.Error(), "its own line") {
				t.Errorf("%q with %q: got %s, %v", line, args, got, err)
			}
		}
	}
	for name, value := range map[string]string{"serial": "a --read-only", "socket-path": "/a\n" + Variable("read-only") + "=1", "target": "a read-only=1"} {
		if got, err := load(t, "", []string{Variable(name) + "=" + value}); err == nil || !strings.Contains(err.Error(), "its own variable") {
			t.Errorf("the variable for %s: got %s, %v", name, got, err)
		}
	}
}

func TestValuesThatOnlyResembleSettingsAreKept(t *testing.T) {
	for _, want := range []string{
		"read-only", "my target disk", "a - b", "a -1", "-a", "a -x", "/my read-only images/a.raw", "/a --old.raw", "2k,burst=10k,for=30s", "nqn.x:a,target:1", "serial: 5",
	} {
		if got, err := load(t, "serial = "+want, nil); err != nil || strings.Split(got, "|")[1] != want {
			t.Errorf("%s: got %s, %v", want, got, err)
		}
	}
	if got, err := load(t, `--serial="a --read-only"`, nil); err != nil || !strings.HasPrefix(got, "|a --read-only|[]|false") {
		t.Errorf("a value in quotes: got %s, %v", got, err)
	}
}

func TestNVMeCLIAddressesPointToTheURL(t *testing.T) {
	for _, line := range []string{"-t tcp -a 127.0.0.1 -s 4420", "--transport=tcp --traddr=127.0.0.1", "TRADDR = h", "transport=tcp,traddr=h", "--nqn x"} {
		if _, err := load(t, line, nil); err == nil || !strings.Contains(err.Error(), "nvme+tcp://TRADDR") {
			t.Errorf("%q: %v", line, err)
		}
	}
}

func TestAFlagIsNotTakenAsAValue(t *testing.T) {
	fs := pflag.NewFlagSet("", pflag.ContinueOnError)
	fs.String("serial", "", "")
	fs.Bool("read-only", false, "")
	for args, refused := range map[string]bool{
		"--serial|--read-only": true, "--serial=a --read-only": true, "--serial|a --read-only=true": true,
		"--serial=--read-only": false, "--read-only|--serial|a b": false, "--serial|--other": false, "--serial": false, "--|--serial|--read-only": false,
	} {
		if err := CheckArguments(fs, strings.Split(args, "|")); (err != nil) != refused {
			t.Errorf("%s: %v", args, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte("\xff\xfea\x00=\x00"))
	f.Add([]byte("export \u200b\nexport x\u00a0'"))
	f.Fuzz(func(t *testing.T, data []byte) {
		entries, _ := parse("f", data)
		for _, e := range entries.entries {
			if e.key == "" || strings.ContainsAny(e.value, "\r\n\x00") {
				t.Errorf("entry %+v", e)
			}
		}
	})
}
