"""`envyard serve` against OpenEnv's own server."""
