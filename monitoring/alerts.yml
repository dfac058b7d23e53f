# Example rules for Prometheus. docs/runbook.md says what to do about each.
groups:
  - name: ismstream
    rules:
      - alert: IsmstreamServiceFailed
        expr: ismstream_service_state{state="failed"} == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.service }} has stopped on an error"}
      - alert: IsmstreamWorkStuck
        expr: ismstream_stuck == 1 unless on (service) ismstream_service_state{state="failed"} == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.service }} is not getting on"}
      - alert: IsmstreamServiceOffline
        expr: ismstream_service_state{state="offline"} == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No worker holds {{ $labels.service }}"}
      - alert: IsmstreamPartDown
        expr: ismstream_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "ismstream cannot reach its {{ $labels.part }}"}
      - alert: IsmstreamRoleSilent
        expr: time() - ismstream_role_heartbeat_timestamp_seconds > 60
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The {{ $labels.role }} on {{ $labels.instance }} is silent"}
      - alert: IsmstreamLagging
        expr: ismstream_lag_seconds > 300
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.service }} is {{ $value | humanizeDuration }} behind"}
      - alert: IsmstreamLogHeld
        expr: ismstream_log_held_bytes > 10 * 2^30
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The source of {{ $labels.service }} keeps {{ $value | humanize1024 }}B of WAL for it"}
      - alert: IsmstreamSlotAtRisk
        expr: ismstream_log_margin_bytes < ismstream_log_held_bytes
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The slot of {{ $labels.service }} has used over half of max_slot_wal_keep_size"}
      - alert: IsmstreamBinlogAtRisk
        expr: ismstream_log_margin_seconds < 6 * 3600
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "MySQL may soon purge a binary log that {{ $labels.service }} has not read"}
      - alert: IsmstreamTargetDiffers
        expr: ismstream_verify_differences > 0 or ismstream_verify_failed == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The last verify of {{ $labels.service }} has not found {{ $labels.sink }} equal"}
      - alert: IsmstreamDeadLetters
        expr: ismstream_dead_letters > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.service }} has dead letters"}
      - alert: IsmstreamJobFailed
        expr: ismstream_last_job_failed == 1 or ismstream_failed_jobs > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A job of {{ $labels.service }} has failed"}
      - alert: IsmstreamFileOverdue
        expr: ismstream_file_overdue == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A file that {{ $labels.service }} expects has not come"}
      - alert: IsmstreamConfigBroken
        expr: ismstream_config_broken == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The topic config of {{ $labels.service }} cannot be used"}
      - alert: IsmstreamRoleRestarting
        expr: increase(ismstream_role_starts_total[15m]) > 5
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.role }} on {{ $labels.instance }} keeps restarting"}
