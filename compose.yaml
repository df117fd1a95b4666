# Start it with: make up
# PERDURE_APP is the folder with your app.py. Its own variables, such as ANTHROPIC_API_KEY, go in .env.

x-confined: &confined
  restart: unless-stopped
  read_only: true
  user: "10001:10001"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *confined
  build:
    context: .
    additional_contexts:
      app: ${PERDURE_APP:-examples/refunds}
  init: true
  tmpfs: [/tmp]
  stop_grace_period: 60s # the longest action's timeout, then PERDURE_GRACE
  environment: &environment
    PERDURE_NATS_URL: nats://nats:4222
    PERDURE_NATS_WAIT: 1h
    PERDURE_LOG_FORMAT: json
    PERDURE_CONSOLE_URL: ${PERDURE_CONSOLE_URL:-http://localhost:8080}
    ANTHROPIC_API_KEY:
  healthcheck:
    test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
    interval: 10s
    timeout: 5s
    start_period: 30s

services:
  nats:
    <<: *confined
    image: nats:2.15.1-alpine
    entrypoint: [sh, /etc/nats/start.sh, /var/tmp]
    command: [nats-server, --config, /etc/nats/nats.conf]
    env_file: [deploy/secrets/nats.env]
    ports: ["127.0.0.1:4222:4222", "127.0.0.1:8222:8222"]
    volumes:
      - ./deploy/nats.conf:/etc/nats/nats.conf:ro
      - ./deploy/sync.conf:/etc/nats/sync.conf:ro
      - ./deploy/cluster.conf:/etc/nats/cluster.conf:ro
      - ./deploy/nats-start.sh:/etc/nats/start.sh:ro
      - ./deploy/nats-health.sh:/etc/nats/health.sh:ro
      - ./deploy/secrets/auth.conf:/etc/nats/secrets/auth.conf:ro
      - nats:/var/tmp # a new volume gets this folder's mode, so the server can write it without being root
    healthcheck:
      test: [CMD, sh, /etc/nats/health.sh, "127.0.0.1:8222", /var/tmp, "1"]
      interval: 10s
      timeout: 5s
      start_period: 30s

  agent:
    <<: *service
    command: [serve, agent, "app.py:app", --host, 0.0.0.0, --port, "8000"]
    env_file: [{path: .env, required: false}, deploy/secrets/_agent.env]

  workflow:
    <<: *service
    command: [serve, workflow, "app.py:app", --host, 0.0.0.0, --port, "8000"]
    env_file: [{path: .env, required: false}, deploy/secrets/_workflow.env]

  notifier:
    <<: *service
    command: [serve, notifier, "app.py:app", --host, 0.0.0.0, --port, "8000"]
    env_file: [{path: .env, required: false}, deploy/secrets/_notifier.env]

  console:
    <<: *service
    command: [serve, console, "app.py:app", --host, 0.0.0.0, --port, "8000"]
    env_file: [{path: .env, required: false}, deploy/secrets/_console.env]
    environment:
      <<: *environment
      PERDURE_INDEX: /data/index.sqlite
      PERDURE_CONSOLE_TOKENS: /etc/perdure/console-tokens
    ports: ["127.0.0.1:${PERDURE_CONSOLE_PORTS:-8080}:8000"] # with a range it can be scaled, but moves at each deploy
    volumes: ["index:/data", "./deploy/secrets/console-tokens:/etc/perdure/console-tokens:ro"]

volumes:
  nats:
  index:
