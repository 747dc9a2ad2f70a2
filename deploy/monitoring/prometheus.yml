global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The standalone server's port, Dynamo's DYN_SYSTEM_PORT, or Triton's metrics port.
  - job_name: mstar
    static_configs:
      - targets: ["localhost:8000"]
