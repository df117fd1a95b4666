"""The agent service: conversations, turns, tools and models."""
