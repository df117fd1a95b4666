"""The tools that only an agent has: other agents, and MCP servers."""
