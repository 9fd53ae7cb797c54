"""OpenEnv's protocol, both ways: `server` offers a module, and `openenv_url` plays a server."""
