# Three servers, and three replicas of every stream. Begin with this: it does not convert a single server's data.
# docker compose -f compose.yaml -f deploy/compose.cluster.yaml up --build --wait

x-node: &node
  extends: {file: compose.yaml, service: nats}
  command: &command [nats-server, --config, /etc/nats/cluster.conf]

x-service: &service
  environment:
    PERDURE_NATS_URL: nats://nats:4222,nats://nats-2:4222,nats://nats-3:4222
    PERDURE_REPLICAS: "3"

services:
  nats:
    command: *command
    environment: {SERVER_NAME: nats}
  nats-2:
    <<: *node
    environment: {SERVER_NAME: nats-2}
    ports: !reset []
    volumes: ["nats-2:/var/tmp"]
  nats-3:
    <<: *node
    environment: {SERVER_NAME: nats-3}
    ports: !reset []
    volumes: ["nats-3:/var/tmp"]
  agent: *service
  workflow: *service
  notifier: *service
  console: *service

volumes:
  nats-2:
  nats-3:
