"""Whether a small model learns under `envyard train`, and what envyard adds to a step."""
