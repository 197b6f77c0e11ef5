// Package usage marks the errors that a wrong flag, argument or setting causes. Trying
// again cannot cure those, so the program exits with a code of their own.
package usage

import (
	"errors"
	"fmt"
)

type mistake struct{ error }

func (m mistake) Unwrap() error { return m.error }

// Errorf is [fmt.Errorf] for such an error.
func Errorf(format string, args ...any) error { return mistake{fmt.Errorf(format, args...)} }

// Wrap marks err, unless it is nil.
func Wrap(err error) error {
	if err == nil {
		return nil
	}
	return mistake{err}
}

// Is tells whether err is marked.
func Is(err error) bool { return errors.As(err, new(mistake)) }
