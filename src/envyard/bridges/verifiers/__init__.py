"""Verifiers, both ways: its modules as our environments, and our modules as its environments."""
