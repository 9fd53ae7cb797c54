"""Each benchmark runs from the checkout's root, as `uv run python -m benchmarks.<name>`."""
