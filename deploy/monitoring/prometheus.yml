# Put your own hosts in `targets`. An agent serves its metrics once its file has `metrics = "0.0.0.0:7461"`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: remuda-coordinator
    scheme: https
    # A copy of the head's /etc/remuda/authority.pem. The target is the address that `remuda init` printed.
    tls_config: {ca_file: authority.pem}
    static_configs:
      - targets: [head:7460]

  - job_name: remuda-agent
    static_configs:
      - targets: [gpu01:7461, gpu02:7461]
    # Dashboards for dcgm-exporter know the model by a label that promtool would refuse.
    metric_relabel_configs:
      - source_labels: [model_name]
        target_label: modelName
