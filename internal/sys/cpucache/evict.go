//go:build amd64 || arm64

package cpucache

//go:noescape
func evictLine(p *byte)
