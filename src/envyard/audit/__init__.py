"""`envyard check`: small named checks that find a broken reward without a model."""
