"""The modules that `envyard init` starts from, one for each kind."""
