# The server, Prometheus and Grafana, reachable from this machine only. From the repository's root:
#   echo "GRAFANA_PASSWORD=$(openssl rand -hex 12)" > deploy/.env
#   docker compose -f deploy/compose.yaml up --build
name: convserve

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  convserve:
    <<: *confined
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    ports: ["127.0.0.1:8000:8000"]
    read_only: true
    # To serve a folder of your own, and reload it as it changes:
    # volumes: ["../models:/models:ro"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    read_only: true
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.0.2
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the user admin, and put it in deploy/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/convserve.json
      # Left alone, Grafana reports usage, and fetches news, plugins and avatars.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes:
      - ./monitoring/grafana:/etc/grafana/provisioning:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/convserve.json:ro
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  grafana:
