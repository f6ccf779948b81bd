groups:
  - name: rangeline
    rules:
      # A stopped container leaves DNS, and so has no `up` at all.
      - alert: ServiceDown
        expr: |
          max by (service) (up{job="rangeline"}) == 0
          or max by (service) (
            absent(up{job="rangeline", service="ingest"})
            or absent(up{job="rangeline", service="inference"})
            or absent(up{job="rangeline", service="jobs"})
            or absent(up{job="rangeline", service="cost"})
            or absent(up{job="rangeline", service="worker"})
          )
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.service }} responds.
          runbook: docs/runbook.md#servicedown

      - alert: ServiceNotReady
        expr: min by (service) (rangeline_ready) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} is running but not ready. `rangeline status` gives the reason."
          runbook: docs/runbook.md#servicenotready

      - alert: BacklogGrowing
        expr: |
          max by (model) (rangeline_backlog_age_seconds) > 5
          unless max by (model) (rangeline_backlog_frames)
            < 0.9 * max by (model) (rangeline_backlog_frames offset 1m)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Frames of {{ $labels.model }} wait {{ $value | humanizeDuration }}, and the queue is not shrinking.
          runbook: docs/runbook.md#backloggrowing

      - alert: FramesRefused
        expr: sum(rate(rangeline_frames_total{outcome="refused"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Ingest is at a limit, and rejects frames.
          runbook: docs/runbook.md#framesrefused

      # `increase` misses what a new process counted before its first scrape.
      - alert: DeadLetters
        expr: |
          sum(increase(rangeline_dead_frames_total[10m])) > 0
          or sum(rangeline_dead_frames_total unless rangeline_dead_frames_total offset 10m) > 0
        labels: {severity: warning}
        annotations:
          summary: Accepted frames were answered with an error in the last ten minutes.
          runbook: docs/runbook.md#deadletters

      - alert: SlowAnswers
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(rangeline_frame_duration_seconds_bucket[2m])))
          > 0.25
        for: 3m
        labels: {severity: warning, path: stream}
        annotations: &slow
          summary: The p99 latency is {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#slowanswers

      - alert: SlowAnswers
        expr: |
          histogram_quantile(0.99, sum by (le) (
            rate(rangeline_rpc_duration_seconds_bucket{method=~"Recognize|ModelInfer"}[2m])
          )) > 0.25
        for: 3m
        labels: {severity: warning, path: direct}
        annotations: *slow

      # Only for models with 100 predictions in five minutes: fewer give a noisy ratio.
      - record: model:rangeline_unknown_share:rate5m
        expr: |
          (
            sum by (model) (rate(rangeline_recognitions_total{label=""}[5m]))
            or 0 * sum by (model) (rate(rangeline_recognitions_total[5m]))
          )
          / (sum by (model) (rate(rangeline_recognitions_total[5m])) > 100 / 300)

      # A model with no history is taken to have had 10% unknowns.
      - alert: UnknownsJumped
        expr: |
          model:rangeline_unknown_share:rate5m > 0.2 + (
            avg_over_time(model:rangeline_unknown_share:rate5m[6h] offset 30m)
            or 0.1 + 0 * model:rangeline_unknown_share:rate5m
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} gives no label to {{ $value | humanizePercentage }} of targets."
          runbook: docs/runbook.md#unknownsjumped

      - alert: JobsFailing
        expr: max by (kind) (increase(rangeline_jobs_finished_total{state="failed"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.kind }} job failed in the last half hour.
          runbook: docs/runbook.md#jobsfailing

      - alert: RedisMemoryHigh
        expr: max(rangeline_redis_memory_used_ratio) > 0.7
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Redis uses {{ $value | humanizePercentage }} of its memory. At 80%, ingest rejects frames.
          runbook: docs/runbook.md#redismemoryhigh
