global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: weir # the rules select by this name
    static_configs:
      - targets: [gateway:8081]
