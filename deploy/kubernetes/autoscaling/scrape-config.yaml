# A job for Prometheus, which must have the Secret's api-key mounted at the path below.
scrape_configs:
  - job_name: splitserve
    scrape_interval: 15s
    authorization:
      credentials_file: /etc/prometheus/splitserve/api-key
    static_configs:
      - targets: ["splitserve-control.splitserve.svc:8000"]
        labels: {namespace: splitserve}
