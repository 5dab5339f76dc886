# A whole cluster on one machine's CPU: three stages and a router, each in its own container.
name: stagewise-demo

x-build: &build
  context: ../..
  dockerfile: deploy/Dockerfile
  args:
    BASE_IMAGE: ${BASE_IMAGE:-}

x-stagewise: &stagewise
  init: true
  restart: unless-stopped
  volumes: [cache:/cache]

x-stage: &stage
  <<: *stagewise
  build: { <<: *build, target: cpu }
  environment:
    STAGEWISE_INSECURE: "true" # Stages publish no port, so other machines cannot reach them.
    STAGEWISE_THREADS: "1"
    STAGEWISE_METRICS_PORT: "50151"
  stop_grace_period: 2m

services:
  stage-a: *stage
  stage-b: *stage
  stage-c: *stage

  router:
    <<: *stagewise
    build: { <<: *build, target: router }
    environment:
      STAGEWISE_MODEL: ${STAGEWISE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      STAGEWISE_STAGE: stage-a,stage-b,stage-c
      STAGEWISE_HOST: 0.0.0.0
      STAGEWISE_GRPC_PORT: "50050"
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50050:50050"]
    # This makes Compose stop the router first, so that the stages do not wait to hand their layers over.
    depends_on: [stage-a, stage-b, stage-c]
    stop_grace_period: 40s

  prometheus:
    extends: { file: ../monitoring/services.yaml, service: prometheus }
    profiles: [monitoring]
    command: [--config.file=/etc/stagewise/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    extends: { file: ../monitoring/services.yaml, service: grafana }
    profiles: [monitoring]
    environment:
      PROMETHEUS_URL: http://prometheus:9090
    ports: ["127.0.0.1:3000:3000"]

volumes:
  cache:
  prometheus:
