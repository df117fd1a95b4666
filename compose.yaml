# ANTHROPIC_API_KEY=... docker compose up --build
name: perdure

x-service: &service
  build: .
  depends_on: [nats]
  restart: unless-stopped
  stop_grace_period: 20s

x-environment: &environment
  PERDURE_NATS_URL: nats://nats:4222
  PERDURE_NATS_WAIT: 60s

services:
  nats:
    image: nats:2.15.1-alpine
    command: [--config, /etc/nats/perdure.conf]
    ports: ["127.0.0.1:4222:4222"]
    restart: unless-stopped
    volumes:
      - ./deploy/nats.conf:/etc/nats/perdure.conf:ro
      - nats:/data

  agent:
    <<: *service
    command: [serve, agent, "examples/report/app.py:app"]
    environment:
      <<: *environment
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
      PERDURE_MODEL:

  workflow:
    <<: *service
    command: [serve, workflow, "examples/report/app.py:app"]
    environment: *environment

  notifier:
    <<: *service
    command: [serve, notifier, "examples/report/app.py:app"]
    environment: *environment

  console:
    <<: *service
    command: [serve, console, "examples/report/app.py:app"]
    environment:
      <<: *environment
      PERDURE_INDEX: /data/index.sqlite

volumes:
  nats:
