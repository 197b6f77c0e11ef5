package control

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"
)

// ListOrigins writes a line for each disk of a sidecar, and then their problems.
func ListOrigins(w io.Writer, disks []DiskInfo) {
	t := NewTable(w)
	t.row("DISK", "STATE", "VM", "ORIGIN", "PERMANENT", "SOCKET", "TARGET")
	for _, d := range disks {
		permanent := "no"
		if d.Permanent {
			permanent = "yes"
		}
		t.row(d.Name, d.Status.State, d.Status.FrontEnd.Word(), d.Origin, permanent, cmp.Or(d.Socket, "-"), cmp.Or(d.Status.Target, "-"))
	}
	_ = t.Flush()
	gap := "\n"
	for _, d := range disks {
		for _, problem := range d.Status.Problems {
			fmt.Fprintf(w, "%s%s: %s\n", gap, Printable(d.Name), Printable(problem))
			gap = ""
		}
	}
}

func (e Event) String() string {
	what := e.Type
	if s := e.Status; s != nil {
		what = strings.Join(append([]string{s.State + ", VM " + s.FrontEnd.Word()}, s.Problems...), "; ")
	}
	if e.Job != nil {
		what = e.Job.String()
	}
	return Printable(e.Time.Format(time.DateTime) + " " + e.Disk + ": " + what)
}
