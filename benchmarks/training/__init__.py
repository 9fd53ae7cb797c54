"""The CPU time of a training step, beside plain TRL's and an earlier envyard's."""
