"""Every bundled module under every release of `vf-eval`."""
