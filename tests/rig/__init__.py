"""What the tests run on: real nats-servers, real processes, and a local Messages API."""
