package top

// Sample is one disk over one interval. The doc tags are the text of the reference manual.
type Sample struct {
	Disk     string `json:"disk" doc:"Its name, as the table shows it"`
	Socket   string `json:"socket" doc:"Path of its vhost-user socket"`
	State    string `json:"state" doc:"As in status"`
	Measured bool   `json:"measured" doc:"False, with the rest 0, unless the same process answered at both ends of the interval"`

	ReadIOPS            float64 `json:"read_iops" doc:"Reads a second"`
	WriteIOPS           float64 `json:"write_iops" doc:"Writes a second"`
	ReadBytesPerSecond  float64 `json:"read_bytes_per_second" doc:"Bytes read a second"`
	WriteBytesPerSecond float64 `json:"write_bytes_per_second" doc:"Bytes written a second"`
	P50Seconds          float64 `json:"p50_seconds" doc:"Median latency"`
	P99Seconds          float64 `json:"p99_seconds" doc:"99th percentile of the latency"`
	P999Seconds         float64 `json:"p999_seconds" doc:"99.9th percentile of the latency"`
	Depth               float64 `json:"depth" doc:"Mean number of open requests"`
}

func (m *model) samples() []Sample {
	samples := []Sample{}
	for _, r := range m.rows {
		samples = append(samples, Sample{
			Disk: r.label, Socket: r.Socket, State: r.State, Measured: r.measured,
			ReadIOPS: r.read.requests, WriteIOPS: r.write.requests, ReadBytesPerSecond: r.read.bytes, WriteBytesPerSecond: r.write.bytes,
			P50Seconds: r.p50.Seconds(), P99Seconds: r.p99.Seconds(), P999Seconds: r.p999.Seconds(), Depth: r.depth,
		})
	}
	return samples
}
