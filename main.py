"""An ablation through the Python API: does thinking before each guess help at Wordle?

Usage: python main.py [MODEL]. Each arm is saved as an ordinary run, for `envyard view` and `envyard compare`.
"""

import sys

import envyard as ey


def main(model: str | None = None) -> None:
    for use_think in (False, True):
        run = ey.evaluate(
            "wordle", model, env_args={"use_think": use_think}, num_examples=10, max_tokens=256, seed=0
        )
        print(f"use_think={use_think}: reward {run.summary.avg_reward}, {run.summary.ci95}, in {run.path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
