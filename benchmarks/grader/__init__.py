"""`ey.grade_math` beside math-verify and the AIME scorer of skyrl-gym."""
