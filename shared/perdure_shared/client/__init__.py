"""The Python client. It does nothing that the wire contract does not offer to any NATS client."""
