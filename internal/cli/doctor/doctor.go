// Package doctor checks that a host, its RDMA devices, a target and a VM are
// ready for the sidecar, and says how to cure what is not.
package doctor

import "context"

// Level is how much a finding matters.
type Level string

// The levels. Only a Failure keeps a disk from being served.
const (
	OK      Level = "ok"
	Info    Level = "info"
	Warning Level = "warning"
	Failure Level = "failure"
)

// Finding is the result of looking at one thing.
type Finding struct {
	Subject string `json:"subject" doc:"What was looked at, such as the host or a device"`
	Name    string `json:"name" doc:"Which aspect of it, such as locked memory"`
	Level   Level  `json:"level" doc:"ok, info, warning or failure"`
	Detail  string `json:"detail" doc:"What was found"`
	Cure    string `json:"cure,omitempty" doc:"What to do about it, if anything"`
}

// Check looks at something. It changes nothing, and ends when ctx does.
type Check func(ctx context.Context) []Finding

// Report is the findings of a list of checks.
type Report struct {
	OK       bool      `json:"ok"` // no finding is a Failure
	Failures int       `json:"failures"`
	Warnings int       `json:"warnings"`
	Findings []Finding `json:"findings"`
}

// Run runs the checks in order.
func Run(ctx context.Context, checks []Check) Report {
	r := Report{Findings: []Finding{}}
	for _, check := range checks {
		r.Findings = append(r.Findings, check(ctx)...)
	}
	for _, f := range r.Findings {
		switch f.Level {
		case Failure:
			r.Failures++
		case Warning:
			r.Warnings++
		case OK, Info:
		}
	}
	r.OK = r.Failures == 0
	return r
}
