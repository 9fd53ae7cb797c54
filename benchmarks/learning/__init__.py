"""Whether a small model learns under `envyard train`."""
