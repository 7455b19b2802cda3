"""The HTTP and MCP servers, which keep the model loaded, and the client of the first."""
