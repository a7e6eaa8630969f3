global:
  scrape_interval: 5s

scrape_configs:
  - job_name: surfrl
    honor_labels: true
    static_configs:
      - targets: ["collector:8889"]
