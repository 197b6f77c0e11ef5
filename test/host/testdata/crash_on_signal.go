package main

import (
	"os"
	"os/signal"
	"sync"
	"syscall"
)

// An overlay adds this file to the sidecar; see buildCrashing.
func init() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGUSR2)
	go func() {
		if <-signals == syscall.SIGUSR2 {
			new(sync.Mutex).Unlock()
		}
		panic("a test asked for it")
	}()
}
