# Prometheus alert rules for vhost-blk-rdma. List this file under rule_files, and
# scrape the sidecars in a job named vhost-blk-rdma.
groups:
  - name: vhost-blk-rdma
    rules:
      - alert: VhostBlkSidecarDown
        expr: up{job="vhost-blk-rdma"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The sidecar at {{ $labels.instance }} does not answer.
          description: Its VM's I/O waits until it is back. See its log and its service.

      - alert: VhostBlkStorageDown
        expr: |
          sum without (state) (vhost_blk_rdma_state{state=~"live|degraded|stuck"}) == 0
            unless vhost_blk_rdma_writer_blocked > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Disk {{ $labels.disk }} has no usable path.
          description: Requests wait or fail. vhost-blk-rdma status gives each path's error.

      - alert: VhostBlkVolumeNotOwned
        expr: vhost_blk_rdma_writer_blocked > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The VM on disk {{ $labels.disk }} does not have the right to write its volume.
          description: Its I/O waits. vhost-blk-rdma status names who holds the volume, and the cure.

      - alert: VhostBlkVolumeLost
        expr: vhost_blk_rdma_writer_state{state="lost"} > 0 unless ignoring (state) vhost_blk_rdma_writer_blocked > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The volume of disk {{ $labels.disk }} was taken while its VM was paused.
          description: The VM's I/O will wait if it is resumed. If it has migrated away, stop it here.

      - alert: VhostBlkRequestsStuck
        expr: vhost_blk_rdma_stuck > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Disk {{ $labels.disk }} has a request that is stuck ({{ $labels.cause }}).
          description: The guest waits for it. vhost-blk-rdma status says what holds it, and the cure.

      - alert: VhostBlkIOErrors
        expr: sum without (op) (increase(vhost_blk_rdma_errors_total[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Disk {{ $labels.disk }} has failed requests.
          description: The guest got I/O errors. See the logs of the sidecar and the target.

      - alert: VhostBlkUnflushedWritesAtRisk
        expr: increase(vhost_blk_rdma_unflushed_losses_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Disk {{ $labels.disk }} lost a controller with writes in its cache.
          description: If the target lost power, those writes are gone. Check the guest's data.

      - alert: VhostBlkVMRefused
        expr: vhost_blk_rdma_refused > 0
        labels: {severity: critical}
        annotations:
          summary: Disk {{ $labels.disk }} does not serve its VM.
          description: vhost-blk-rdma status gives the reason, such as memory that is not shared.

      - alert: VhostBlkRingBroken
        expr: vhost_blk_rdma_broken_rings > 0
        labels: {severity: critical}
        annotations:
          summary: The guest corrupted a virtqueue of disk {{ $labels.disk }}.
          description: The queue stays stopped until the guest resets the device or reboots.

      - alert: VhostBlkPathDown
        expr: vhost_blk_rdma_path_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Disk {{ $labels.disk }} has lost path {{ $labels.transport }} {{ $labels.address }}.
          description: vhost-blk-rdma status gives the reason.

      - alert: VhostBlkPathFlapping
        expr: increase(vhost_blk_rdma_reconnects_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: Path {{ $labels.transport }} {{ $labels.address }} of disk {{ $labels.disk }} keeps reconnecting.
          description: Each loss pauses I/O. Check the link, and the target's log.

      - alert: VhostBlkSlow
        expr: |
          histogram_quantile(0.99, sum without (op) (rate(vhost_blk_rdma_request_duration_seconds_bucket{op=~"read|write"}[5m]))) > 0.1
            unless rate(vhost_blk_rdma_throttled_requests_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in a hundred on disk {{ $labels.disk }} takes over 100 ms.
          description: No limit is the cause. See the stalls, the retries and the target's load.

      - alert: VhostBlkZeroCopyLost
        expr: |
          sum without (reason) (rate(vhost_blk_rdma_copied_bytes_total{reason=~"unregistered|stale"}[10m]))
            > rate(vhost_blk_rdma_zero_copy_bytes_total[10m]) + 1e6
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Disk {{ $labels.disk }} copies most of its data.
          description: Guest memory is not registered. The log says why; the locked-memory limit is the usual cause.
