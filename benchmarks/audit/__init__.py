"""What `envyard check` finds in code that it has no knowledge of."""
