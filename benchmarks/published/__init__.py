"""Published Verifiers modules, for the benchmarks that play and check them."""
