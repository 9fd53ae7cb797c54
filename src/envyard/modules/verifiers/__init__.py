"""A Verifiers module as an envyard environment."""
