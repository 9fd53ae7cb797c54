"""The rows of the rewards in `held_out.toml`, laid out as each project lays them out."""

import contextlib
import io
import json
import random
import re
from typing import Any

from .development import COUNT, QWEN_MATH, Row, _chat, _math, _verl, _with_prompt, countdown
from .source import Source, evaluate, extract

ARC = "fchollet/ARC-AGI", "399030444e0ab0cc8b4e199870fb20b863846f34"
TINYZERO = "Jiayi-Pan/TinyZero", "95df88f2dcb05f33bd18da546531b52d0954c18b"


def _parquet(source: Source, path: str) -> list[Row]:
    import pyarrow.parquet

    return list(pyarrow.parquet.read_table(io.BytesIO(source.read(path))).to_pylist())


def _columns(rows: list[Row], *more: str) -> list[Row]:
    """Keep the columns that verl gives to a reward, and any that are named."""
    names = ["data_source", "prompt", "reward_model", "extra_info", *more]
    return [{name: row[name] for name in names} for row in rows]


def _mmlu(source: Source) -> list[tuple[str, dict[str, str], str]]:
    """Return every fiftieth STEM question of MMLU, with its options by letter and the right letter."""
    records = source.other(*QWEN_MATH).records("evaluation/data/mmlu_stem/test.jsonl", 50 * COUNT)[::50]
    return [
        (r["question"], dict(zip("ABCD", r["choices"], strict=True)), "ABCD"[r["answer"]]) for r in records
    ]


def logic_rl(source: Source) -> list[Row]:
    """Return the project's puzzles of five people, whose prompt ends by opening the think tag."""
    return _with_prompt(_columns(_parquet(source, "data/kk/instruct/5ppl/test.parquet")[:COUNT]))


def grpo_zero(source: Source) -> list[Row]:
    """Return the generated puzzles of the development half under this project's prompt."""
    template = source.constant("countdown_task.py", "USER_TEMPLATE")
    system = source.constant("countdown_task.py", "SYSTEM_MESSAGE")
    puzzles = [row["reward_model"]["ground_truth"] for row in countdown(source.other(*TINYZERO))]
    return [{"prompt": _chat(template.format(**puzzle), system), **puzzle} for puzzle in puzzles]


def mt_r1_zero(source: Source) -> list[Row]:
    """Return the project's test sentences, half from Chinese and half from English."""
    records = _parquet(source, "data/test/parquet/test_base_enzh_zhen.parquet")
    rows = _with_prompt(_columns(records[: COUNT // 2] + records[-COUNT // 2 :], "lg"))
    for row in rows:
        row["extra_info"]["lg"] = row.pop("lg")
    return rows


def guru_arc(source: Source) -> list[Row]:
    """Return the first training tasks of ARC-AGI-1, as the project's own function lays them out."""
    script = "data_preprocess/logic/arcagi.py"
    lay_out = source.definition(script, "make_map_fn")("train", "simulation__arcagi1")
    arc = source.other(*ARC)
    # Git shows a folder as a heading and then one name on each line.
    names = re.findall(r"(?m)^\w+\.json$", arc.read("data/training").decode())[:COUNT]
    with contextlib.redirect_stdout(io.StringIO()):
        return _columns([lay_out(json.loads(arc.read(f"data/training/{n}")), i) for i, n in enumerate(names)])


def guru_ordering(source: Source) -> list[Row]:
    """Return puzzles from the project's own generator, as its own function lays them out."""
    script = "data_preprocess/logic/puzzle_gen.py"
    generator = source.definition(script, "BirdPuzzleGenerator")
    template = re.findall(r'instruction = f"(.*)"', source.code(script))[0]
    kinds = ["birds", "mammals", "fruits", "vehicles", "instruments", "gemstones", "people"]
    things = {kind: source.constant(script, kind) for kind in kinds}
    make = source.definition("data_preprocess/logic/process_puzzles_dataset.py", "make_map_fn")
    lay_out = make("test", "logic__ordering_puzzle_dataset")

    rows = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        # The generator draws from the global random state, which is put back afterwards.
        stack.callback(random.setstate, random.getstate())
        random.seed(0)
        for index in range(COUNT):
            kind = kinds[index % len(kinds)]
            chosen = random.sample(things[kind], random.randint(3, 7))
            puzzle = generator(chosen)
            record = {
                "id": index,
                "instruction": template.format(type_name=kind, birds_str=", ".join(chosen)),
                "input": "".join(f"{n}. {c.text}\n" for n, c in enumerate(puzzle.generate_puzzle(), 1)),
                "ground_truth": puzzle.ground_truth_birds,
                "num_objects": len(chosen),
            }
            rows.append(lay_out(record, index))
    return _columns(rows)


def slime_choice(source: Source) -> list[Row]:
    """Return MMLU in place of the gated GPQA, under our own prompt because the project has none."""
    ask = "Answer this question. End with a line of the form Answer: $LETTER, where $LETTER is your choice."
    rows = []
    for question, options, letter in _mmlu(source):
        text = "\n".join([ask, "", question, *(f"{key}) {option}" for key, option in options.items())])
        rows.append({"prompt": _chat(text), "label": letter, "metadata": {"choices": [*options.values()]}})
    return rows


def nemo_rl_choice(source: Source) -> list[Row]:
    ask = source.read("examples/prompts/mmlu.txt").decode()
    build = source.definition("nemo_rl/data/processors.py", "_construct_multichoice_prompt")
    return [{"prompt": _chat(build(ask, q, options)), "answer": a} for q, options, a in _mmlu(source)]


def easyr1_math(source: Source) -> list[Row]:
    template = source.read("examples/format_prompt/math.jinja").decode().strip()
    tasks = [
        (template.replace("{{ content | trim }}", r["question"].strip()), r["answer"]) for r in _math(source)
    ]
    return _verl("hiyouga/math12k", tasks)


def swift_math(source: Source) -> list[Row]:
    """Return MATH with its worked solutions, in place of the NuminaMath set that draws on it."""
    script = source.read("examples/train/grpo/internal/fipo.sh").decode()
    system = re.findall(r'--system """(.*)"""', script)[0].replace("\\\\", "\\")
    return [{"prompt": _chat(r["question"], system), "solution": r["solution"]} for r in _math(source)]


def reasoning_gym_bases(source: Source) -> list[Row]:
    """Return conversions between number bases from the project's own generator."""
    task = extract(source.code("reasoning_gym/algorithmic/base_conversion.py"), ["BaseConversionDataset"])
    build = f"tasks = BaseConversionDataset(BaseConversionConfig(seed=0, size={COUNT}))"
    items: Any = evaluate("\n".join([source.code("reasoning_gym/dataset.py"), task, build]), "tasks")
    system = source.constant("reasoning_gym/utils.py", "SYSTEM_PROMPTS")["DeepSeekZero"]
    return _verl("reasoning_gym", [(item["question"], item["answer"]) for item in items], system)
