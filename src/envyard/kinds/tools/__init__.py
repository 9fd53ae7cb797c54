"""Tools from functions, ready schemas and MCP servers, and the environment that offers them."""
