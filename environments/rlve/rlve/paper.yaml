# All 400 environments under the curriculum of the RLVE paper (arXiv 2511.07317).
environments: all
reward_key: reward
format_coef: 0.0
use_controllers: true
initial_difficulty: 0
difficulty_sliding_window_size: 4
min_metric_to_increase_difficulty: 0.9
min_prompts_before_difficulty_check: 8
