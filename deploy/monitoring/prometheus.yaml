global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  # The rules know the servers by a job name that contains "convserve".
  - job_name: convserve
    static_configs:
      - targets: ["convserve:8000"]
