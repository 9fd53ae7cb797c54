import envyard as ey


def generate(rng, difficulty):
    number = rng.randrange(10 ** (difficulty + 1))
    return {"question": str(number), "answer": str(2 * number)}


def load_environment(bonus: int = 0):
    rubric = ey.Rubric({"correct": lambda reply, answer: (reply == answer) + bonus})
    rule = {"min_prompts_before_difficulty_check": 2}
    return ey.SingleTurnEnv(generate=generate, rubric=rubric, curriculum=rule)
