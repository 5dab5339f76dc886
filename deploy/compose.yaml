# One node of a cluster. COMPOSE_PROFILES in .env chooses its services: see .env.example.
name: stagewise

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    BASE_IMAGE: ${BASE_IMAGE:-}

x-stagewise: &stagewise
  env_file: .env
  # Use the host's own addresses, ports and firewall. That avoids NAT between stages, and publishing a port for each GPU.
  network_mode: host
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  logging:
    driver: json-file # Docker and Podman both have this driver.
    options: { max-size: 20m, max-file: "5" }
  volumes:
    - cache:/cache
    - ${MODELS_DIR:-./models}:/models:ro
    - ./tls:/tls:ro
    - ./keys:/keys:ro # A folder and not a file, so that the container still sees a file that an editor has replaced.

x-stages: &stages
  <<: *stagewise
  environment:
    STAGEWISE_TOKEN: ${STAGEWISE_TOKEN:?set it in .env to one secret, the same on every node}
    STAGEWISE_METRICS_PORT: ${STAGEWISE_METRICS_PORT-50151}
  # A stage that is told to stop serves on until the router has moved its layers to other hosts.
  stop_grace_period: 2m

services:
  stages:
    <<: *stages
    profiles: [gpu]
    # NCCL needs 64 MiB for each rank, and Docker's default is 64 MiB in all. Only what is used takes memory.
    shm_size: 2gb
    build:
      <<: *build
      target: cuda
      args:
        BASE_IMAGE: ${BASE_IMAGE:-}
        TORCH_BUILD: ${TORCH_BUILD:-}
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  cpu-stages:
    <<: *stages
    profiles: [cpu]
    build: { <<: *build, target: cpu }

  router:
    <<: *stagewise
    profiles: [head]
    build: { <<: *build, target: router }
    environment:
      # The API listens only on loopback, unless there is a key or STAGEWISE_HOST is set.
      STAGEWISE_HOST: ${STAGEWISE_HOST:-${STAGEWISE_API_KEY:+0.0.0.0}}
      STAGEWISE_API_KEY: ${STAGEWISE_API_KEY:-}
      STAGEWISE_GRPC_PORT: ${STAGEWISE_GRPC_PORT-50050}
    # This makes Compose stop the router first, so that open requests finish before this node's stages stop.
    depends_on:
      stages: { condition: service_started, required: false }
      cpu-stages: { condition: service_started, required: false }
    stop_grace_period: 40s

  prometheus:
    extends: { file: monitoring/services.yaml, service: prometheus }
    profiles: [monitoring]
    network_mode: host
    extra_hosts: ["router:127.0.0.1"]
    command:
      - --config.file=/etc/stagewise/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090

  grafana:
    extends: { file: monitoring/services.yaml, service: grafana }
    profiles: [monitoring]
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      PROMETHEUS_URL: http://127.0.0.1:9090

volumes:
  cache:
  prometheus:
