# Prometheus alert rules for npud. Add this file to `rule_files`, and scrape each daemon's `metrics`
# address in a job whose name starts with "npud". docs/operations.md describes each metric.
groups:
  - name: npud
    rules:
      - alert: NpudDown
        expr: up{job=~"npud.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "npud on {{ $labels.instance }} does not answer"
          description: "See `systemctl status npud` and `journalctl -u npud -p err` on that host."

      - alert: NpudRestartsOften
        expr: changes(npud_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "npud on {{ $labels.instance }} has restarted {{ $value }} times in 30 minutes"
          description: "Each restart ends every lease. See `journalctl -u npud -p err`."

      - alert: NpudChipOutOfService
        expr: npud_device_state{state=~"failed|lost|stuck"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Chip {{ $labels.device }} on {{ $labels.instance }} is {{ $labels.state }}"
          description: "`npud doctor` shows the error, and what to do."

      - alert: NpudChipLeftDrained
        expr: npud_device_drained == 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "Chip {{ $labels.device }} on {{ $labels.instance }} has been drained for 6 hours"
          description: "`npud undrain {{ $labels.device }}` puts it back into service."

      - alert: NpudChipMemoryAlmostFull
        expr: npud_device_memory_free_bytes / npud_device_memory_total_bytes < 0.02
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Chip {{ $labels.device }} on {{ $labels.instance }} has {{ $value | humanizePercentage }} of its memory free"
          description: "`npud top` shows who holds it, and how much is outside npud."

      - alert: NpudWorkIsStalled
        expr: rate(npud_device_busy_seconds_total[10m]) > 0.95 and rate(npud_commands_completed_total[10m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Chip {{ $labels.device }} on {{ $labels.instance }} is busy, but completes no command"
          description: "A kernel with a long timeout may hang. `npud top` shows the lease, and `npud kill` ends it."

      - alert: NpudDeviceFaults
        expr: increase(npud_stream_failures_total{reason=~"DEVICE_FAULT|KERNEL_TIMEOUT"}[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "Streams on chip {{ $labels.device }} of {{ $labels.instance }} often fail with {{ $labels.reason }}"
          description: "If this happens to several users, suspect the chip. See `npu-smi info` and CANN's logs."

      - alert: NpudKeeperUnavailable
        expr: sum without (method) (increase(npud_call_errors_total{reason="KEEPER_UNAVAILABLE"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "npud on {{ $labels.instance }} cannot use a keeper"
          description: "Shareable allocations fail. `npud doctor` names the keeper and the cause."

      - alert: NpudQuotaAlmostUsed
        expr: |
          (npud_quota_used / (npud_quota_limit > 0) > 0.9)
            * on (job, instance, user) group_left (name) npud_user_info
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.name }} uses {{ $value | humanizePercentage }} of the quota {{ $labels.resource }} on {{ $labels.instance }}"
          description: "`npud quotas` shows each user's quotas."

      - alert: NpudCertificateExpiresSoon
        expr: npud_certificate_expires_soon == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.certificate }} on {{ $labels.instance }} expires soon, or has expired"
          description: "Renew it. For one of the daemon's own files, then run `npud reload`."

      - alert: NpudReloadRefused
        expr: npud_reload_refused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "npud on {{ $labels.instance }} has refused its configuration file"
          description: "The old rules stay in force, and a restart may fail. `npud doctor` shows the cause."

      - alert: NpudSettingsWaitForRestart
        expr: npud_settings_needing_restart > 0
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} settings of npud on {{ $labels.instance }} wait for a restart"
          description: "`npud doctor` names them."

      - alert: NpudDropsLogLines
        expr: increase(npud_log_lines_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "npud on {{ $labels.instance }} drops log lines, which may include audit lines"
          description: "Check the journal, or whatever reads the daemon's stderr."

      - alert: NpudCannotAcceptConnections
        expr: increase(npud_accept_errors_total[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "npud on {{ $labels.instance }} cannot accept connections"
          description: "It has probably run out of file descriptors. `npud doctor` shows the limit."
