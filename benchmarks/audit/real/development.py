"""The rows of the rewards in `development.toml`, laid out as each project lays them out."""

import io
import json
import random
import re
from typing import Any

from .source import Source, evaluate

Row = dict[str, Any]
COUNT = 60

GSM8K = "openai/grade-school-math", "3101c7d5072418e28b9008a6636bde82a006892c"
QWEN_MATH = "QwenLM/Qwen2.5-Math", "a45202bd16f1ec06f433442dc1152d0074773465"
NQ = "google-research-datasets/natural-questions", "fb26a3073b1fe636c97302890a27b491d6530130"
AQUA = "google-deepmind/AQuA", "26b64ed1f22208c6742f47df547dfd65088ec30d"

# These paraphrase constraints of the kinds that open-instruct's verifier checks.
CONSTRAINTS: list[tuple[str, str, Row]] = [
    ("Do not use a comma anywhere.", "validate_no_commas", {}),
    ("Write only in lower case.", "validate_lowercase", {}),
    ("Write only in capital letters.", "validate_uppercase", {}),
    ("Put your whole reply in double quotes.", "validate_quotation", {}),
    ("Give your reply a title in double angle brackets, like <<my title>>.", "validate_title", {}),
    ("Use exactly 3 markdown bullet points.", "verify_bullet_points", {"N": 3}),
    ("Use at most 50 words.", "validate_word_constraint", {"N": 50, "quantifier": "at most"}),
    ("Use the words harbour and lantern.", "verify_keywords", {"keyword_list": ["harbour", "lantern"]}),
    ("End with the exact phrase: That is all.", "validate_end", {"end_phrase": "That is all."}),
    ("Write your whole reply as JSON.", "validate_json_format", {}),
]


def _chat(user: str, system: str | None = None) -> list[Row]:
    head = [{"role": "system", "content": system}] if system else []
    return [*head, {"role": "user", "content": user}]


def _verl(data_source: str, tasks: list[tuple[str, Any]], system: str | None = None) -> list[Row]:
    return [
        {
            "data_source": data_source,
            "prompt": _chat(text, system),
            "reward_model": {"style": "rule", "ground_truth": truth},
            "extra_info": {"split": "test", "index": index},
        }
        for index, (text, truth) in enumerate(tasks)
    ]


def _with_prompt(rows: list[Row]) -> list[Row]:
    """Copy the prompt into `extra_info`, because early forks of verl grade it together with the reply."""
    for row in rows:
        row["extra_info"]["prompt"] = row["prompt"][-1]["content"]
    return rows


def _make_prefix(source: Source, path: str) -> Any:
    """Return a script's prompt builder, which is cut out as text because one script does not parse."""
    return evaluate(re.findall(r"(?s)def make_prefix.*?return prefix", source.code(path))[0], "make_prefix")


def _gsm8k(source: Source) -> list[tuple[str, str]]:
    records = source.other(*GSM8K).records("grade_school_math/data/test.jsonl", COUNT)
    return [(record["question"], record["answer"].split("####")[1].strip()) for record in records]


def _math(source: Source) -> list[Row]:
    """Return problems of the MATH test set, each with its `question`, `solution` and `answer`."""
    return source.other(*QWEN_MATH).records("evaluation/data/eval_rm_maj_example/math_cot_100.jsonl", COUNT)


def _nq(source: Source) -> list[tuple[str, Row]]:
    records = source.other(*NQ).records("nq_open/NQ-open.dev.jsonl", COUNT)
    return [(record["question"] + "?", {"target": record["answer"]}) for record in records]


def verl_gsm8k(source: Source) -> list[Row]:
    ask = source.constant("examples/data_preprocess/gsm8k.py", "instruction_following")
    return _verl("openai/gsm8k", [(f"{q} {ask}", a.replace(",", "")) for q, a in _gsm8k(source)])


def verl_math(source: Source) -> list[Row]:
    ask = source.constant("examples/data_preprocess/math_dataset.py", "instruction_following")
    tasks = [(f"{record['question']} {ask}", record["answer"]) for record in _math(source)]
    return _verl("DigitalLearningGmbH/MATH-lighteval", tasks)


def verl_dapo(source: Source) -> list[Row]:
    """Return AIME 2024 under a paraphrase of DAPO's instruction, which is not in the repository."""
    ask = "Solve this problem. End with a line of the form Answer: $Answer, where $Answer is your result."
    records = source.other(*QWEN_MATH).records("evaluation/data/aime24/test.jsonl", COUNT)
    return _verl("math_dapo", [(f"{ask}\n\n{r['problem']}", str(int(r["answer"]))) for r in records])


def verl_search(source: Source) -> list[Row]:
    script = "examples/data_preprocess/preprocess_search_r1_dataset.py"
    ask = source.constant(script, "DEFAULT_USER_CONTENT_PREFIX")
    system = source.constant(script, "DEFAULT_SYSTEM_CONTENT")
    return _verl("searchR1_nq", [(ask + question, truth) for question, truth in _nq(source)], system)


def search_r1(source: Source) -> list[Row]:
    prefix = _make_prefix(source, "scripts/data_process/nq.py")
    return _with_prompt(_verl("nq", [(prefix({"question": q}, "base"), truth) for q, truth in _nq(source)]))


def countdown(source: Source) -> list[Row]:
    """Return solvable puzzles of three or four numbers, like those of the project's data set."""
    prefix = _make_prefix(source, "examples/data_preprocess/countdown.py")
    rng = random.Random(0)
    tasks: list[tuple[str, Any]] = []
    while len(tasks) < COUNT:
        numbers = [rng.randint(1, 99) for _ in range(rng.choice([3, 4]))]
        target = numbers[0]
        for number in numbers[1:]:
            quotient = [] if target % number else [target // number]
            target = rng.choice([target + number, target - number, target * number, *quotient])
        rng.shuffle(numbers)
        if 10 <= target <= 100:
            text = prefix({"target": target, "nums": numbers}, "base")
            tasks.append((text, {"target": target, "numbers": numbers}))
    return _with_prompt(_verl("countdown", tasks))


def multiply(source: Source) -> list[Row]:
    prefix = _make_prefix(source, "examples/data_preprocess/multiply.py")
    rng = random.Random(1)
    pairs = [[rng.randrange(10 ** rng.choice([1, 2, 3, 3])) for _ in range(2)] for _ in range(COUNT)]
    tasks = [(prefix({"num1": a, "num2": b}), a * b) for a, b in pairs]
    return _with_prompt(_verl("yolo/multiply-3_digit", tasks))


def toolrl(source: Source) -> list[Row]:
    import pyarrow.parquet

    return list(
        pyarrow.parquet.read_table(io.BytesIO(source.read("dataset/rlla_4k/test.parquet"))).to_pylist()
    )


def ifeval(source: Source) -> list[Row]:
    """Return the project's own evaluation prompts, each followed by one constraint."""
    records = source.records("human_eval/data/eval_instances_tulu_1.jsonl", COUNT)
    tasks = []
    for index, record in enumerate(records):
        ask, function, arguments = CONSTRAINTS[index % len(CONSTRAINTS)]
        tasks.append(
            (f"{record['prompt'].strip()}\n\n{ask}", json.dumps({"func_name": function, **arguments}))
        )
    return _verl("ifeval_old", tasks)


def open_r1(source: Source) -> list[Row]:
    recipe = source.read("recipes/DeepSeek-R1-Distill-Qwen-1.5B/grpo/config_demo.yaml").decode()
    system = json.loads(re.findall(r"(?m)^system_prompt: (.*)", recipe)[0])
    return [{"prompt": _chat(r["question"], system), "solution": r["solution"]} for r in _math(source)]


def trl_math(source: Source) -> list[Row]:
    system = source.constant("examples/scripts/gspo.py", "SYSTEM_PROMPT")
    return [{"prompt": _chat(r["question"], system), "solution": r["solution"]} for r in _math(source)]


def _unsloth(source: Source, notebook: str, name: str) -> list[Row]:
    system = source.definition(notebook, name)
    return [{"prompt": _chat(q, system), "question": q, "answer": a} for q, a in _gsm8k(source)]


def unsloth_llama(source: Source) -> list[Row]:
    return _unsloth(source, "nb/Llama3.1_(8B)-GRPO.ipynb", "SYSTEM_PROMPT")


def unsloth_gemma(source: Source) -> list[Row]:
    return _unsloth(source, "nb/Gemma3_(1B)-GRPO.ipynb", "system_prompt")


def vlm_r1_choice(source: Source) -> list[Row]:
    """Return AQuA's questions as the project lays out a question that has no image."""
    module = source.code("src/open-r1-multimodal/src/open_r1/vlm_modules/qwen_module.py")
    template = re.findall(r'case _:\s+return "(\{Question\}.*)"', module)[0]
    rows = []
    for record in source.other(*AQUA).records("test.json", COUNT):
        problem = "\n".join([record["question"], *record["options"]])
        content = [{"type": "text", "text": template.format(Question=problem)}]
        rows.append(
            {
                "prompt": [{"role": "user", "content": content}],
                "problem": problem,
                "solution": f"<answer> {record['correct']} </answer>",
                "accu_reward_method": "mcq",
            }
        )
    return rows
