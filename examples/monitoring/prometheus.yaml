# prometheus --config.file prometheus.yaml, beside kvrack serve --http 9470
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: kvrack
    static_configs:
      - targets: ["127.0.0.1:9470"]
