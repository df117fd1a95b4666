"""The tools that only an agent has: other agents, questions, MCP servers and the provider's own."""
