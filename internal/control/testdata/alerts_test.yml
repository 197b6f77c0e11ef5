# For promtool test rules. In the first test, alerts fire for the disk "bad", and none for "good".
rule_files: [../../../packaging/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 15s
    input_series:
      - {series: 'up{job="vhost-blk-rdma",disk="bad"}', values: 0x160}
      - {series: 'up{job="vhost-blk-rdma",disk="good"}', values: 1x160}
      - {series: 'vhost_blk_rdma_state{disk="bad",state="live"}', values: 0x160}
      - {series: 'vhost_blk_rdma_state{disk="bad",state="waiting"}', values: 1x160}
      - {series: 'vhost_blk_rdma_state{disk="good",state="live"}', values: 0x160}
      - {series: 'vhost_blk_rdma_state{disk="good",state="degraded"}', values: 1x160}
      - {series: 'vhost_blk_rdma_requests_in_flight{disk="bad"}', values: 8x160}
      - {series: 'vhost_blk_rdma_requests_in_flight{disk="good"}', values: 8x160}
      - {series: 'vhost_blk_rdma_requests_total{disk="bad",op="read"}', values: 5x160}
      - {series: 'vhost_blk_rdma_requests_total{disk="good",op="read"}', values: 5x160}
      - {series: 'vhost_blk_rdma_requests_total{disk="good",op="write"}', values: 0+1x160}
      - {series: 'vhost_blk_rdma_errors_total{disk="bad",op="read"}', values: 0+1x160}
      - {series: 'vhost_blk_rdma_errors_total{disk="good",op="read"}', values: 7x160}
      - {series: 'vhost_blk_rdma_unflushed_losses_total{disk="bad"}', values: 0+1x160}
      - {series: 'vhost_blk_rdma_refused{disk="bad"}', values: 1x160}
      - {series: 'vhost_blk_rdma_broken_rings{disk="bad"}', values: 1x160}
      - {series: 'vhost_blk_rdma_path_up{disk="bad"}', values: 0x160}
      - {series: 'vhost_blk_rdma_path_up{disk="good"}', values: 1x155 0x4}
      - {series: 'vhost_blk_rdma_reconnects_total{disk="bad"}', values: 0+1x160}
      - {series: 'vhost_blk_rdma_reconnects_total{disk="good"}', values: 0x150 1x9}
      - {series: 'vhost_blk_rdma_request_duration_seconds_bucket{disk="bad",op="read",le="0.268435456"}', values: 0x160}
      - {series: 'vhost_blk_rdma_request_duration_seconds_bucket{disk="bad",op="read",le="+Inf"}', values: 0+9x160}
      - {series: 'vhost_blk_rdma_request_duration_seconds_bucket{disk="good",op="read",le="0.268435456"}', values: 0x160}
      - {series: 'vhost_blk_rdma_request_duration_seconds_bucket{disk="good",op="read",le="+Inf"}', values: 0+9x160}
      - {series: 'vhost_blk_rdma_throttled_requests_total{disk="good"}', values: 0+9x160}
      - {series: 'vhost_blk_rdma_zero_copy_bytes_total{disk="bad"}', values: 0x160}
      - {series: 'vhost_blk_rdma_zero_copy_bytes_total{disk="good"}', values: 0x160}
      - {series: 'vhost_blk_rdma_copied_bytes_total{disk="bad",reason="unregistered"}', values: 0+100000000x160}
      - {series: 'vhost_blk_rdma_copied_bytes_total{disk="good",reason="policy"}', values: 0+100000000x160}
    promql_expr_test:
      - expr: count by (disk) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{disk="bad"}', value: 11}]

  # A disk that waits for its volume is not reported as one without a path.
  - interval: 15s
    input_series:
      - {series: 'vhost_blk_rdma_state{disk="running",state="live"}', values: 0x40}
      - {series: 'vhost_blk_rdma_writer_blocked{disk="running"}', values: 1x40}
      - {series: 'vhost_blk_rdma_writer_state{disk="running",state="lost"}', values: 1x40}
      - {series: 'vhost_blk_rdma_writer_blocked{disk="paused"}', values: 0x40}
      - {series: 'vhost_blk_rdma_writer_state{disk="paused",state="lost"}', values: 1x40}
    promql_expr_test:
      - expr: count by (disk, alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{disk="running",alertname="VhostBlkVolumeNotOwned"}', value: 1}
          - {labels: '{disk="paused",alertname="VhostBlkVolumeLost"}', value: 1}
