package rig

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

var shellBlock = regexp.MustCompile("(?ms)^```sh\n(.*?)^```$")

// Blocks returns the command blocks of a page of the manual: those fenced as "sh".
func Blocks(t testing.TB, page string) []string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(Checkout(), page))
	must(t, err)
	var blocks []string
	for _, match := range shellBlock.FindAllStringSubmatch(string(text), -1) {
		blocks = append(blocks, match[1])
	}
	if len(blocks) == 0 {
		t.Fatalf("%s has no command blocks", page)
	}
	return blocks
}

// Terminal is a shell in which a test types what a reader would. Its folder,
// variables and background jobs last from one block to the next.
type Terminal struct {
	Dir string // Where it starts.
	Bin string // First on its PATH.

	t     testing.TB
	shell *Process
	input io.Writer
	typed int
}

// NewTerminal starts a shell in a scratch folder. Any command that fails in it
// fails the test.
func NewTerminal(t testing.TB) *Terminal {
	t.Helper()
	return newTerminal(t)
}

// NewHostTerminal is NewTerminal on a hypervisor of its own, as far as a sidecar
// can tell: it has its own name, machine ID and volume locks, and the host NQN
// nqn.2026-01.com.example:NAME. It needs the lab.
func NewHostTerminal(t testing.TB, name string) *Terminal {
	t.Helper()
	RequireLab(t)
	term := newTerminal(t, "unshare", "--mount", "--uts")
	term.Type(fmt.Sprintf(`echo %[1]s > /proc/sys/kernel/hostname
mount -t tmpfs shm /dev/shm
mount -t tmpfs nvme /etc/nvme
echo nqn.2026-01.com.example:%[1]s > /etc/nvme/hostnqn
echo %[2]x > .machine-id
mount --bind .machine-id /etc/machine-id`, name, fmt.Sprintf("%16.16s", name)))
	return term
}

// newTerminal starts the shell through the command in launcher, if there is one.
func newTerminal(t testing.TB, launcher ...string) *Terminal {
	t.Helper()
	term := &Terminal{Dir: Dir(t), Bin: Dir(t), t: t}
	orders := filepath.Join(Dir(t), "orders")
	must(t, syscall.Mkfifo(orders, 0o600))
	input, err := os.OpenFile(orders, os.O_RDWR, 0)
	must(t, err)
	t.Cleanup(func() { input.Close() })
	// In a session of its own, the shell and its jobs are one process group.
	term.input, term.shell = input, Start(t, "setsid", append(launcher, "bash", "-e", "-o", "pipefail", orders)...)
	t.Cleanup(func() { _ = syscall.Kill(-term.shell.PID(), syscall.SIGKILL) })
	term.Type(fmt.Sprintf("cd %q; PATH=%q:$PATH", term.Dir, term.Bin))
	return term
}

// Provide puts a shell script on the PATH.
func (term *Terminal) Provide(name, script string) {
	term.t.Helper()
	must(term.t, os.WriteFile(filepath.Join(term.Bin, name), []byte("#!/bin/sh\n"+script+"\n"), 0o755))
}

// EmulateKVM stands in for a reader's hardware: QEMU gets "tcg" where it is given
// "kvm", and these arguments, which are quoted for the shell, after its own.
func (term *Terminal) EmulateKVM(arguments string) {
	term.t.Helper()
	program, err := exec.LookPath("qemu-system-x86_64")
	must(term.t, err)
	term.Provide("qemu-system-x86_64", `for word; do shift; [ "$word" != kvm ] || word=tcg; set -- "$@" "$word"; done
exec `+program+` "$@" -nodefaults `+arguments)
}

// Type runs commands and returns what was printed meanwhile.
func (term *Terminal) Type(commands string) string {
	term.t.Helper()
	term.typed++
	begin, end := fmt.Sprintf("[block %d]\n", term.typed), fmt.Sprintf("[end of block %d]\n", term.typed)
	_, err := fmt.Fprintf(term.input, "printf %q\n%s\nprintf %q\n", begin, commands, end)
	must(term.t, err)
	// A block may build the program or the lab, which takes longer than Patience.
	for limit := time.Now().Add(4 * Patience); !strings.Contains(term.shell.Log(), end); time.Sleep(20 * time.Millisecond) {
		if !term.shell.Running() || time.Now().After(limit) {
			term.t.Fatalf("this did not succeed:\n%s", commands)
		}
	}
	_, output, _ := strings.Cut(term.shell.Log(), begin)
	output, _, _ = strings.Cut(output, end)
	return output
}

// Sidecar stands for the sidecar that a command in the terminal starts on a socket
// in its folder, and waits until that answers. Its Process is nil.
func (term *Terminal) Sidecar(socket string) *Sidecar {
	term.t.Helper()
	s := NewSidecar(term.t)
	s.Socket = filepath.Join(term.Dir, socket)
	Eventually(term.t, s.Socket, func() bool {
		conn, err := net.Dial("unix", s.Socket+".ctl")
		return err == nil && conn.Close() == nil
	})
	return s
}

// Page is the command blocks of a page that a test has yet to run.
type Page struct {
	term   *Terminal
	blocks []string
}

// Read opens a page. The test fails unless it runs every block.
func (term *Terminal) Read(page string) *Page {
	term.t.Helper()
	p := &Page{term, Blocks(term.t, page)}
	term.t.Cleanup(func() {
		if len(p.blocks) > 0 && !term.t.Failed() {
			term.t.Errorf("no test runs these blocks of %s: %q", page, p.blocks)
		}
	})
	return p
}

// Skip drops the next block, which contains text and which another test runs.
func (p *Page) Skip(text string) {
	p.term.t.Helper()
	if len(p.blocks) == 0 || !strings.Contains(p.blocks[0], text) {
		p.term.t.Fatalf("the next block does not contain %q", text)
	}
	p.blocks = p.blocks[1:]
}

// In makes the page's next blocks run in another terminal, and returns the page.
func (p *Page) In(term *Terminal) *Page {
	p.term = term
	return p
}

// RunTo runs the blocks up to and including the next that contains text, and
// returns the output of that one.
func (p *Page) RunTo(text string) (output string) {
	p.term.t.Helper()
	return p.term.Type(p.runBefore(text))
}

// RunToExit is RunTo for a block of one command, which must end with that exit code.
func (p *Page) RunToExit(text string, code int) (output string) {
	p.term.t.Helper()
	return p.term.Type(fmt.Sprintf("code=0; {\n%s} || code=$?; echo exit code $code; [ $code = %d ]", p.runBefore(text), code))
}

// RepeatUntil is RunTo, but repeats that last block until it prints want.
func (p *Page) RepeatUntil(text, want string) {
	p.term.t.Helper()
	block := p.runBefore(text)
	Eventually(p.term.t, fmt.Sprintf("%q from %q", want, block), func() bool { return strings.Contains(p.term.Type(block), want) })
}

// runBefore runs the blocks before the next that contains text, and returns that
// one for the caller to run.
func (p *Page) runBefore(text string) (block string) {
	p.term.t.Helper()
	n := slices.IndexFunc(p.blocks, func(block string) bool { return strings.Contains(block, text) })
	if n < 0 {
		p.term.t.Fatalf("no further block contains %q", text)
	}
	for _, block := range p.blocks[:n] {
		p.term.Type(block)
	}
	block, p.blocks = p.blocks[n], p.blocks[n+1:]
	return block
}
