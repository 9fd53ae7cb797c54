"""All 400 RLVE environments through `envyard eval`, beside rlve-gym called directly."""
