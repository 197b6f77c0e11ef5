package control

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"
	"go.uber.org/zap"

	"github.com/vhost-blk-rdma/vhost-blk-rdma/internal/disk/meter"
)

// MetricsAddress reads "PORT" or "HOST:PORT". With no host, it is on loopback.
// "off" gives no address.
func MetricsAddress(text string) (string, error) {
	if text = strings.TrimSpace(text); strings.EqualFold(text, "off") {
		return "", nil
	}
	if !strings.Contains(text, ":") {
		text = ":" + text
	}
	host, port, err := net.SplitHostPort(text)
	if _, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil {
		return "", errors.New("give a port, such as 9460, or a host and port, such as 0.0.0.0:9460 or [::1]:9460, or off")
	}
	if host == "" {
		host = "127.0.0.1"
	}
	return net.JoinHostPort(host, port), nil
}

// StartMetrics serves /metrics, and nothing else, on a TCP address.
func StartMetrics(address string, disks func() []Status, log *zap.Logger) (*Server, error) {
	l, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("serve metrics on %s: %w; give each sidecar its own --metrics port, on an address of this host", address, cause(err))
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metricsHandler(disks))
	mux.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	return serve(l, func() {}, mux, log), nil
}

// scraping is held for each scrape. One reads files in /proc, so many at once would take many threads.
var scraping sync.Mutex

// metricsHandler keeps nothing between scrapes, since most control sockets never see one.
func metricsHandler(disks func() []Status) http.Handler {
	gather := prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		scraping.Lock()
		defer scraping.Unlock()
		registry := prometheus.NewRegistry()
		registry.MustRegister(collector(disks), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
		return registry.Gather()
	})
	return promhttp.HandlerFor(gather, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}

// collector turns each disk's status into metrics at each scrape, so they cost requests nothing.
type collector func() []Status

func (m Metric) desc() *prometheus.Desc {
	return prometheus.NewDesc(m.Name, m.Help, append([]string{"disk"}, m.Labels...), nil)
}

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, m := range Metrics {
		out <- m.desc()
	}
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, status := range c() {
		for _, m := range Metrics {
			m.read(&status, sink{m.Type, m.desc(), status.Name, out})
		}
	}
}

// sink takes the samples of one metric.
type sink struct {
	kind string
	desc *prometheus.Desc
	disk string
	out  chan<- prometheus.Metric
}

func (k sink) labels(own []string) []string {
	all := append([]string{k.disk}, own...)
	for i := range all {
		all[i] = strings.ToValidUTF8(all[i], "\uFFFD") // file names may be any bytes
	}
	return all
}

func (k sink) value(v float64, labels ...string) {
	kind := prometheus.GaugeValue
	if k.kind == counter {
		kind = prometheus.CounterValue
	}
	k.out <- prometheus.MustNewConstMetric(k.desc, kind, v, k.labels(labels)...)
}

func (k sink) histogram(h *meter.Histogram, labels ...string) {
	// One bound to each doubling, from 8 µs to 34 s. They are bounds of the
	// finer buckets too, so the counts are exact.
	const first, last, step = 24, 112, 4
	buckets := map[float64]uint64{}
	var below uint64
	for i, n := range h.Counts {
		if i >= first && i <= last && i%step == 0 {
			buckets[meter.Start(i).Seconds()] = below
		}
		below += n
	}
	k.out <- prometheus.MustNewConstHistogram(k.desc, below, h.Seconds(), buckets, k.labels(labels)...)
}
