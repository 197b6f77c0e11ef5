package logsample

import (
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

func TestEachMessageHasItsShareOfEachPeriod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.InfoLevel)
		log := First(zap.New(core), 2, time.Second)
		for range 2 {
			for i := range 10 {
				log.With(zap.Int("try", i)).Warn("often")
			}
			log.Warn("once")
			time.Sleep(time.Second)
		}
		if often, once := logs.FilterMessage("often").Len(), logs.FilterMessage("once").Len(); often != 4 || once != 2 {
			t.Errorf("got %d and %d lines", often, once)
		}
	})
}
