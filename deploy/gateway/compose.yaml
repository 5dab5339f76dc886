# A gateway in front of several routers: see .env.example.
# It is a project apart from the node's, so that it holds the clients' streams while a router on this host restarts.
name: stagewise-gateway

services:
  gateway:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      target: router
      args:
        BASE_IMAGE: ${BASE_IMAGE:-}
    command: [gateway]
    env_file: .env
    environment:
      STAGEWISE_ROUTER: ${STAGEWISE_ROUTER:?set it in .env to the URL of each router}
      STAGEWISE_PORT: ${STAGEWISE_PORT:-8080} # A router on this host has port 8000.
    network_mode: host
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    logging:
      driver: json-file
      options: { max-size: 20m, max-file: "5" }
    stop_grace_period: 40s # Keep this longer than STAGEWISE_DRAIN_TIMEOUT.
