package control

import "cmp"

// The values of [Writer.Protection].
const (
	ProtectionReservation = "reservation"
	ProtectionLock        = "lock"
	ProtectionNone        = "none"
)

// The values of [Writer.State].
const (
	WriterIdle    = "idle"
	WriterWaiting = "waiting"
	WriterHeld    = "held"
	WriterLost    = "lost"
)

// Writer is a disk's right to write its volume.
type Writer struct {
	Protection string `json:"protection" doc:"What keeps other writers out: reservation (the target and this host's lock), lock (only that lock) or none"`
	State      string `json:"state" doc:"One of idle (no VM is running), waiting, held, lost (another has taken the volume)"`
	Key        string `json:"key" doc:"This sidecar's reservation key"`
	Other      string `json:"other" doc:"Who else holds or wants the volume, in words"`
	Problem    string `json:"problem" doc:"Why a running VM's I/O is held for want of the right to write"`
}

// DescribeProtection puts a [Writer.Protection] in words.
func DescribeProtection(protection string) string {
	return cmp.Or(map[string]string{
		ProtectionReservation: "a reservation on the target keeps other writers out",
		ProtectionLock:        "a lock keeps out other writers on this host only",
		ProtectionNone:        "nothing keeps other writers out",
	}[protection], protection)
}

// DescribeDurability puts a [Status.Durability] in words.
func DescribeDurability(durability string) string {
	return cmp.Or(map[string]string{
		"no-cache":  "durable when acknowledged: the target has no volatile cache",
		"fua":       "durable when acknowledged: each bypasses the target's cache with FUA",
		"flush":     "durable when acknowledged: the target's cache is flushed first",
		"writeback": "in the target's cache until the guest flushes",
	}[durability], durability)
}

// DescribeLateWrites puts a [Status.LateWrites] in words.
func DescribeLateWrites(lateWrites string) string {
	return cmp.Or(map[string]string{
		"drain": "after a crash or a timeout, the target drains those still open",
		"timer": "after a crash or a timeout, a timed fence waits out those still open",
	}[lateWrites], lateWrites)
}

func (w Writer) describe() []string {
	state := map[string]string{
		WriterIdle:    "takes the volume when a VM runs",
		WriterWaiting: "waits for the volume",
		WriterHeld:    "holds the volume",
		WriterLost:    "has lost the volume, and will not write it again until \"volume take\" is run here",
	}[w.State]
	if w.Protection == ProtectionNone {
		state = ""
	}
	if state != "" && w.Key != "" {
		state += "; key " + w.Key
	}
	lines := []string{state, DescribeProtection(w.Protection)}
	if w.Other != "" {
		lines = append(lines, "the other party is "+w.Other)
	}
	return lines
}
