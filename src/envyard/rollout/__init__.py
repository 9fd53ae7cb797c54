"""The one rollout loop, and what keeps many of them in flight."""
