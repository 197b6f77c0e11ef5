package control

import (
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/zap"
)

func TestScrape(t *testing.T) {
	address := startMetrics(t, "a\"b\n\xff.sock")
	url := "http://" + address.String()
	_, body := get(t, http.DefaultClient, url+"/metrics")
	body = strings.ReplaceAll(body, `disk="a\"b\n`+"\uFFFD"+`"`, "DISK")
	for _, want := range []string{
		`requests_total{DISK,op="read"} 1000`,
		`errors_total{DISK,op="read"} 1`,
		`request_duration_seconds_bucket{DISK,op="read",le="6.5536e-05"} 0`,
		`request_duration_seconds_bucket{DISK,op="read",le="0.000131072"} 600`,
		`request_duration_seconds_bucket{DISK,op="read",le="0.000262144"} 1000`,
		`request_duration_seconds_sum{DISK,op="read"} 0.128`,
		`copied_bytes_total{DISK,reason="unaligned"} 1.048576e+06`,
		`path_up{address="b:4420",DISK,transport="tcp"} 0`,
		`reconnects_total{address="a:4420",DISK,transport="rdma"} 1`,
		`state{DISK,state="degraded"} 1`,
		`fences_active{DISK} 1`,
		`job_state{DISK,kind="move",state="running"} 1`,
		`job_done_bytes{DISK,kind="move"} 1.048576e+06`,
	} {
		if !strings.Contains(body, "\nvhost_blk_rdma_"+want+"\n") {
			t.Errorf("missing: %s", want)
		}
	}
	for _, m := range Metrics {
		if !strings.Contains(body, "# TYPE "+m.Name+" "+m.Type+"\n") {
			t.Errorf("missing: the %s %s", m.Type, m.Name)
		}
	}
	for _, path := range []string{"/status", "/settings", "/debug/pprof/"} {
		if code, _ := get(t, http.DefaultClient, url+path); code != http.StatusNotFound {
			t.Errorf("the metrics port answers %s with %d", path, code)
		}
	}
	if _, err := StartMetrics(address.String(), nil, zap.NewNop()); err == nil || !strings.Contains(err.Error(), "its own --metrics port") {
		t.Errorf("a port in use gave %v", err)
	}
}

func TestMetricsFollowTheConventions(t *testing.T) {
	if problems, err := testutil.CollectAndLint(collector(new(fake).all)); err != nil || len(problems) > 0 {
		t.Error(problems, err)
	}
}

func TestMetricsAddress(t *testing.T) {
	for text, want := range map[string]string{
		" 9460 ": "127.0.0.1:9460", ":9460": "127.0.0.1:9460", "0.0.0.0:1": "0.0.0.0:1", "[::1]:1": "[::1]:1",
		"": "", "Off": "", "host": "", "70000": "", "::1": "", "http://host:1": "",
	} {
		if got, err := MetricsAddress(text); got != want || (err != nil) != (want == "" && text != "Off") {
			t.Errorf("%q: got %q, %v; want %q", text, got, err, want)
		}
	}
}

func TestAlertsUseMetricsThatExist(t *testing.T) {
	rules, err := os.ReadFile("../../packaging/alerts.yml")
	must(t, err)
	names := regexp.MustCompile(`vhost_blk_rdma_\w+`).FindAllString(string(rules), -1)
	if len(names) == 0 {
		t.Fatal("the rules use no metric")
	}
	for _, name := range names {
		if !slices.ContainsFunc(Metrics, func(m Metric) bool { return m.Name == strings.TrimSuffix(name, "_bucket") }) {
			t.Errorf("there is no metric %s", name)
		}
	}
}
