groups:
  - name: remuda
    rules:
      - alert: RemudaCoordinatorDown
        expr: up{job="remuda-coordinator"} == 0 or remuda_coordinator_healthy == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The coordinator is down or cannot write its journal. Running jobs go on, and nothing starts."
      - alert: RemudaHeadSilent
        expr: remuda_heads_silent > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "A head does not answer, and the cluster will not outlast another failure. See `remuda head list`."
      - alert: RemudaRequeueingPaused
        expr: remuda_requeueing_paused == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "So many nodes are silent that their jobs are not requeued. Look at the network."
      - alert: RemudaNodeSilent
        expr: remuda_node_state{state=~"suspect|lost"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} is {{ $labels.state }}."
      - alert: RemudaNodeFaulty
        expr: remuda_node_state{state="faulty"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} starts no jobs. `remuda nodes` says why."
      - alert: RemudaNodeFailsStarts
        expr: avg_over_time((remuda_node_starts_allowed == bool 0)[1h:1m]) > 0.25
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} keeps failing its starts. See `remuda events --node {{ $labels.node }}`."
      - alert: RemudaGpuFaulty
        expr: remuda_gpu_faulty == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }}:{{ $labels.gpu }} is quarantined, missing or broken. `remuda gpus` says why."
      - alert: RemudaGpuThrottled
        expr: max by (node, gpu, cause) (remuda_gpu_throttled) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }}:{{ $labels.gpu }} is slowed down: {{ $labels.cause }}."
      - alert: RemudaGpuNeedsReset
        expr: max by (node, gpu) (DCGM_FI_DEV_ROW_REMAP_PENDING) == 1
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.node }}:{{ $labels.gpu }} has a memory row to replace at its next reset."
      - alert: RemudaAgentUnmeasured
        expr: up{job="remuda-agent"} == 0 or time() - remuda_agent_sample_timestamp_seconds > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gives no fresh figures."
      - alert: RemudaGpusHeldIdle
        expr: max by (job_id, user) (remuda_task_gpu_busy_ratio) < 0.05 and on () sum(remuda_class_waiting_gpus) > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "Job {{ $labels.job_id }} of {{ $labels.user }} leaves its GPUs idle while others wait."
      - alert: RemudaLongWait
        expr: remuda_longest_wait_seconds > 2 * 86400
        labels: { severity: info }
        annotations:
          summary: "A job has waited for over two days. `remuda why` explains it."
      - alert: RemudaPaused
        expr: remuda_paused == 1
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "The policy has let nothing start for an hour."
