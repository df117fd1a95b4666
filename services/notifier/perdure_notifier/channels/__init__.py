"""Channels, and the delivery of each notice through one."""
