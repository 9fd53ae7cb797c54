"""Any module in a `GRPOTrainer` of one's own. `envyard train` uses the same class."""

from envyard.train.rollouts import Rollouts

__all__ = ["Rollouts"]
