"""The ports, implemented on NATS JetStream, and the FastStream host that runs a service on them."""
