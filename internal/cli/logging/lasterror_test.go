package logging

import (
	"errors"
	"io"
	"testing"

	"go.uber.org/zap"
)

func TestTheLastErrorIsKeptWhateverTheLevel(t *testing.T) {
	var last LastError
	log := last.Watch(New(io.Discard, Plain, zap.ErrorLevel)).With(zap.String("path", "p"))
	want := func(text string) {
		t.Helper()
		if at, got := last.Get(); got != text || at.IsZero() != (text == "") {
			t.Errorf("got %q at %v, want %q", got, at, text)
		}
	}
	log.Warn("advice")
	log.Info("retrying", zap.Error(errors.New("no matter")))
	want("")
	log.Warn("connection lost", zap.Error(errors.New("reset")))
	want("connection lost path=p error=reset")
	log.Error("the namespace has shrunk")
	want("the namespace has shrunk path=p")
}
