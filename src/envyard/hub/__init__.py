"""Scaffolding, installing, pulling and publishing modules."""
