"""Keeping the model warm behind HTTP or MCP, and asking such a server."""
