"""RLVE's 400 problem generators, at any difficulty."""

import os
from random import Random
from typing import Any

import envyard as ey

INSTRUCTION = "Put your final answer between <answer> and </answer>."
ATTEMPTS = 5  # at generating one task


def make_part(
    name: str, kwargs: dict[str, Any] | None, rubric: ey.Rubric, generation_seconds: float, **options: Any
) -> ey.Environment:
    """With `kwargs` of None, the environment's controller sets the parameters for each difficulty."""
    from rlve import upstream

    def generate(rng: Random, difficulty: int, split: str) -> dict[str, Any]:
        for replaced in range(ATTEMPTS):
            parameters = rng.choice(upstream.parameters_at(name, difficulty)) if kwargs is None else kwargs
            seed = rng.getrandbits(31) + (split == "eval") * 2**31
            try:
                with ey.cpu_limit(generation_seconds):
                    problem = upstream.generate(name, parameters, seed)
                    question = problem.prompt_generator()
                    reference = problem.parameter.get("reference_answer")
                    answer = None if reference is None else str(reference)
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
                continue
            info = {"environment": name, "parameters": parameters, "seed": seed, "replaced": replaced}
            return {
                "question": question,
                "prompt": f"{question}\n\n{INSTRUCTION}",
                "answer": answer,
                "info": info,
            }
        raise ey.InfraError(
            f"{name} made no problem at difficulty {difficulty} in {ATTEMPTS} tries. {failure}"
        )

    env = ey.SingleTurnEnv(generate=generate, rubric=rubric, parser=ey.XMLParser(["answer"]), **options)
    env.has_levels = kwargs is None
    return env


@ey.entry_point
def load_environment(
    environments: str | list[str] | None = None,
    difficulty: int | None = None,
    config: str | None = None,
    reward_key: str | None = None,
    format_coef: float | None = None,
    generation_seconds: float = 5.0,
    rlve_path: str | None = None,
    prefill: str | None = None,
) -> ey.Environment:
    # Imported here, so that Verifiers can import this module without its requirements.
    from rlve import upstream
    from rlve.config import Entry, read_config

    if clone := rlve_path or os.environ.get("RLVE_PATH"):
        upstream.use_clone(clone)
    settings = read_config(config or os.environ.get("RLVE_CONFIG_PATH") or "starter")
    if difficulty is not None:
        if difficulty < 0:
            raise ey.UsageError(f"difficulty must be at least 0, but is {difficulty}.")
        settings.use_controllers, settings.initial_difficulty = True, difficulty
    key = reward_key or settings.reward_key
    coef = settings.format_coef if format_coef is None else format_coef
    if key not in upstream.WRONG:
        raise ey.UsageError.unknown("reward_key", key, upstream.WRONG)

    def signal(reply: str, info: dict[str, Any], parser: ey.Parser) -> dict[str, float]:
        # Built again from its seed: a problem's state does not survive JSON.
        problem = upstream.generate(info["environment"], info["parameters"], info["seed"])
        verdict = upstream.verify(info["environment"], problem, parser.parse_answer(reply))
        return {
            "score": verdict[key] + coef * verdict["format_score"],
            **verdict,
            "replaced": info["replaced"],
        }

    known = upstream.registries()[0]
    listed = settings.environments if isinstance(settings.environments, dict) else {}
    chosen = settings.environments if environments is None else environments
    parts, weights = {}, {}
    for name in known if chosen == "all" else [chosen] if isinstance(chosen, str) else chosen:
        if name not in known:
            raise ey.UsageError.unknown("RLVE environment", str(name), known)
        entry = listed.get(name) or Entry()
        kwargs = None if settings.use_controllers else entry.kwargs or {}
        if kwargs is not None:
            upstream.check_parameters(name, kwargs)
        weights[name] = entry.weight
        parts[name] = make_part(
            name,
            kwargs,
            ey.Rubric([signal]),
            generation_seconds,
            prefill=prefill,
            curriculum=settings.curriculum,
            pass_metric="accuracy",
            forfeit_reward=upstream.WRONG[key],
            forfeit_metrics=upstream.WRONG,
        )
    return ey.Mix(parts, weights)
