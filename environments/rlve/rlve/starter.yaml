# The default: seven environments. `kwargs` are used only if use_controllers is false.
environments:
  Multiplication: {weight: 1.0, kwargs: {digit_num: 3}}
  Division: {weight: 1.0, kwargs: {divisor_digit_num: 2, answer_digit_num: 2}}
  Sorting: {weight: 1.0, kwargs: {N: 6}}
  EuclidGame: {weight: 1.0, kwargs: {MAX_X_Y: 30}}
  ShortestPath: {weight: 1.0, kwargs: {N: 6, edge_density: 0.4}}
  SpiralMatrix: {weight: 1.0, kwargs: {MAX_M_N: 4}}
  LightUpPuzzle: {weight: 1.0, kwargs: {MAX_N_M: 4, density: 0.7}}
format_coef: 0.0
use_controllers: true
initial_difficulty: 0
difficulty_sliding_window_size: 1
min_metric_to_increase_difficulty: 0.5
min_prompts_before_difficulty_check: 8
