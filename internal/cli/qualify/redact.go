package qualify

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"
)

const (
	redacted = "[redacted]"
	// leastFragment is the shortest part of a key that is recognized without its prefix.
	leastFragment = 12
)

var (
	// anyKey is a key for DH-HMAC-CHAP or TLS in the form that nvme-cli prints, also in a URL.
	anyKey     = regexp.MustCompile(`(?i)(DHHC|NVMeTLSkey)-1(:|%3A)[a-z0-9+/=%:]*`)
	base64Run  = regexp.MustCompile(`[A-Za-z0-9+/=%]+`)
	jsonString = regexp.MustCompile(`"(\\.|[^"\\])*"`)
)

// HoldsKey tells whether there is a key in text.
func HoldsKey(text string) bool { return anyKey.MatchString(text) }

// redactor removes keys from text: any that has its prefix, and the parts of our own.
// No message quotes one, but a report also holds what the user typed and the target said.
type redactor struct{ fragments map[string]bool }

func newRedactor(keys ...string) redactor {
	r := redactor{map[string]bool{}}
	for _, key := range keys {
		// A key may have been wrapped over lines.
		for _, part := range base64Run.FindAllString(strings.Join(strings.Fields(key), ""), -1) {
			for ; len(part) >= leastFragment; part = part[1:] {
				r.fragments[part[:leastFragment]] = true
			}
		}
	}
	return r
}

func (r redactor) text(text string) string {
	return base64Run.ReplaceAllStringFunc(anyKey.ReplaceAllString(text, redacted), func(word string) string {
		plain, err := url.PathUnescape(word)
		if err != nil {
			plain = word
		}
		for ; len(plain) >= leastFragment; plain = plain[1:] {
			if r.fragments[plain[:leastFragment]] {
				return redacted
			}
		}
		return word
	})
}

// report goes through the JSON form, so that no field can be forgotten.
func (r redactor) report(report Report) (clean Report, err error) {
	data, err := json.Marshal(report)
	if err == nil {
		err = json.Unmarshal(jsonString.ReplaceAllFunc(data, r.literal), &clean)
	}
	if err != nil {
		return Report{}, fmt.Errorf("encode the report: %w", err)
	}
	return clean, nil
}

func (r redactor) literal(quoted []byte) []byte {
	var text string
	_ = json.Unmarshal(quoted, &text) // it came from Marshal
	quoted, _ = json.Marshal(r.text(text))
	return quoted
}

// redactedError is an error with another text.
type redactedError struct {
	text  string
	cause error
}

func (e redactedError) Error() string { return e.text }

func (e redactedError) Is(target error) bool { return errors.Is(e.cause, target) }
