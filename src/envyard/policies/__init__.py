"""Who plays: an endpoint, a local model, the oracle, a person, a function or a recording."""
