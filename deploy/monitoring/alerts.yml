groups:
  - name: mstar
    rules:
      - alert: MstarDown
        expr: up{job="mstar"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
      - alert: MstarWorkerSilent
        expr: mstar_conductor_status_age_seconds > 30
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A worker of {{ $labels.instance }} has stopped reporting."
      - alert: MstarReplicaRestarting
        expr: increase(mstar_replica_restarts_total[15m]) > 0 or mstar_workers_down > 0
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.instance }} has failed. Its log says why."
      - alert: MstarRequestsFailing
        # Bad input fails in preprocessing, and is not the server's fault.
        expr: |
          (
            sum by (instance, served_model_name) (rate(mstar_requests_total{outcome=~"error|timeout|truncated"}[5m]))
            - (
              sum by (instance, served_model_name) (rate(mstar_data_worker_preprocess_failures_total[5m]))
              or sum by (instance, served_model_name) (0 * mstar_requests_in_flight)
            )
          ) / sum by (instance, served_model_name) (rate(mstar_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.instance }} fail, time out or are cut."
      - alert: MstarPreprocessingFailing
        expr: |
          sum by (instance, served_model_name) (rate(mstar_data_worker_preprocess_failures_total[5m]))
          / sum by (instance, served_model_name) (rate(mstar_requests_total[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most input to {{ $labels.instance }} fails to decode. Its log says if the fault is ours."
      - alert: MstarTurningClientsAway
        expr: sum by (instance, served_model_name) (rate(mstar_http_refusals_total{status="503"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} is full. Add a replica."
      - alert: MstarSlowAdmission
        expr: |
          histogram_quantile(
            0.95, sum by (instance, served_model_name, le) (rate(mstar_request_queue_seconds_bucket[5m]))
          ) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} wait over 5 s to start."
      - alert: MstarCacheFull
        # A full pool is normal while the prefix cache holds it, since those pages can be evicted.
        expr: |
          (mstar_kv_pages_used - mstar_kv_pages_cached) / mstar_kv_pages_total > 0.9
          or (
            mstar_kv_pages_used / mstar_kv_pages_total > 0.98
            and ignoring (resource) mstar_component_pending_steps > 0
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} of {{ $labels.instance }} is short of pages."
      - alert: MstarPreprocessingBacklog
        expr: mstar_data_worker_queue_depth > 32
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU for decoding its input."
