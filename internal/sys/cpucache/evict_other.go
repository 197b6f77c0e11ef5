//go:build !amd64 && !arm64

package cpucache

func evictLine(*byte) {}
