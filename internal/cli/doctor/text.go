package doctor

import (
	"fmt"
	"strings"
	"unicode"
)

// String is the report for people: the findings under their subjects, and a verdict.
func (r Report) String() string {
	return FormatFindings(r.Findings) + fmt.Sprintf("%s, %s.\n", count(r.Failures, "failure"), strings.ToLower(count(r.Warnings, "warning")))
}

// FormatFindings lists findings under their subjects, with a blank line after each subject's.
func FormatFindings(findings []Finding) string {
	var subjects []string
	bySubject, width := map[string][]Finding{}, 0
	for _, f := range findings {
		if bySubject[f.Subject] == nil {
			subjects = append(subjects, f.Subject)
		}
		bySubject[f.Subject] = append(bySubject[f.Subject], f)
		width = max(width, len(f.Name))
	}
	var b strings.Builder
	for _, subject := range subjects {
		fmt.Fprintln(&b, printable(subject))
		for _, f := range bySubject[subject] {
			label, name, text := labels[f.Level], f.Name, f.Detail
			if f.Cure != "" {
				text += "\n-> " + strings.ReplaceAll(f.Cure, "\n", "\n-> ")
			}
			for line := range strings.SplitSeq(text, "\n") {
				fmt.Fprintf(&b, "  %-4s  %-*s  %s\n", label, width, name, printable(line))
				label, name = "", ""
			}
		}
		b.WriteByte('\n')
	}
	return b.String()
}

var labels = map[Level]string{OK: "ok", Info: "", Warning: "WARN", Failure: "FAIL"}

func count(n int, noun string) string {
	switch n {
	case 0:
		return "No " + noun + "s"
	case 1:
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// printable keeps what a target or a VM calls itself from steering the terminal.
func printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, s)
}
