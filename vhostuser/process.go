package vhostuser

import (
	"bytes"
	"errors"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// process tells a front end from a later process with the same ID.
type process struct {
	PID     int    `json:"pid"` // 0 for one in another PID namespace
	Boot    string `json:"boot_id"`
	Started string `json:"start_ticks"` // empty where /proc hides the process
}

func identify(pid int) process {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	p := process{PID: pid, Boot: string(bytes.TrimSpace(boot))}
	_, p.Started = readProcessStat(pid)
	return p
}

func (p process) alive() bool {
	if p.PID <= 0 || errors.Is(unix.Kill(p.PID, 0), unix.ESRCH) {
		return false
	}
	state, _ := readProcessStat(p.PID)
	return state != "Z" && identify(p.PID) == p
}

// readProcessStat returns fields 3 and 22 of /proc/PID/stat, if it can be read.
func readProcessStat(pid int) (state, started string) {
	stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	// The second field is the name, in parentheses, and may hold anything.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) < 20 {
		return "", ""
	}
	return fields[0], fields[19]
}
