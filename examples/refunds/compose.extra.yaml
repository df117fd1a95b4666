# What this app needs beside Perdure's own services. `make up` adds this file.

x-client: &client
  environment: {BANK_ADDRESS: "bank:8099"}
  depends_on:
    bank: {condition: service_healthy}

services:
  bank:
    build:
      context: .
      additional_contexts:
        app: ${PERDURE_APP:-examples/refunds}
    entrypoint: [python, bank.py, "8099", 0.0.0.0]
    init: true
    restart: unless-stopped
    read_only: true
    user: "10001:10001"
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1:8099'); c.request('GET', '/'); c.getresponse()"]
      interval: 5s
      timeout: 5s
  agent: *client
  workflow: *client
