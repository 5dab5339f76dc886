apiVersion: 1
providers:
  - name: Stagewise
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
