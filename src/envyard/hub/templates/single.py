"""Add two numbers, in one turn."""

from random import Random

import envyard as ey


def correct(completion: list[ey.Message], answer: str, parser: ey.Parser) -> float:
    return float(parser.parse_answer(completion) == answer)


@ey.entry_point
def load_environment(num_eval_examples: int = 50, seed: int = 0) -> ey.Environment:
    every_pair = [(a, b) for a in range(10, 100) for b in range(10, 100)]
    pairs = Random(seed).sample(every_pair, 1000 + num_eval_examples)
    rows = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]
    parser = ey.XMLParser(["answer"])
    return ey.SingleTurnEnv(
        dataset=rows[num_eval_examples:],
        eval_dataset=rows[:num_eval_examples],
        system_prompt=f"Reply with a whole number, in this format:\n{parser.get_format_str()}",
        parser=parser,
        rubric=ey.Rubric([correct]),
        oracle=lambda answer: parser.format_answer(answer),
        forfeit_reward=0.0,  # for a reply that hangs or crashes the grader
    )
