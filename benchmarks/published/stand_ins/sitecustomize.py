"""In each Python that a module runs in: no socket but loopback, and rows of ours from `load_dataset`.

Every row asks for a sum, in the columns of the dataset that it stands in for.
"""

import builtins
import json
import random
import string
import sys
from typing import Any

LETTERS = "ABCD"
ROWS = {"agentlans/wikipedia-paragraphs": 2200, "openai/gsm8k": 1000, "chiayewken/competition_math": 1000}
_NAMES = ("Ada Byron", "Alan Turing", "Grace Hopper", "Emmy Noether", "Kurt Godel", "Mary Somerville")


def _words(seed: int) -> str:
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8))) for _ in range(8))


def row(dataset: str, i: int) -> dict[str, Any]:
    a, b = 11 + i, 100 + 7 * i
    question, total, place = f"What is {a} plus {b}?", str(a + b), a % 4
    options = [str(a + b + 2 * (k - place)) for k in range(4)]
    letter, lettered = LETTERS[place], dict(zip(LETTERS, options, strict=True))
    pair = options[place - a % 2 :][:2]
    exam = {"question": question, "options": lettered}
    tests = [f"assert add_{a}({n}) == {n + a}" for n in (1, 20, 300)]
    model = "from pydantic import BaseModel\nclass Sum(BaseModel):\n    total: int"
    call = {"name": "add", "arguments": {"a": a, "b": b}}
    layouts: dict[str, dict[str, Any]] = {
        "ai2_arc": {
            "question": question,
            "answerKey": letter,
            "choices": {"text": options, "label": [*LETTERS]},
        },
        "ascii-tree": {
            "prompt": f"Draw a tree of one leaf, in <ascii_formatted> tags. {question}",
            "verification_info": json.dumps({"ground_truth": f"sum\n `-- {total}"}),
        },
        "boolq": {"passage": question, "question": f"is it {pair[0]}", "answer": a % 2 == 0},
        "hellaswag": {"ctx_a": question, "ctx_b": "it is", "activity_label": "Sums", "endings": options}
        | {"label": str(place)},
        "legalbench": {"text": f"{question} Is it {pair[0]}?", "answer": ("Yes", "No")[a % 2]},
        "LongBench": {"question": question, "context": "Sums.", "answer": letter, "_id": str(i)}
        | {f"choice_{key}": value for key, value in lettered.items()}
        | {"domain": "Sums", "sub_domain": "Two terms", "difficulty": "easy", "length": "short"},
        "mbpp": {"prompt": f"Write add_{a}(n), which adds {a}.", "test_list": tests, "task_id": i}
        | {"test_imports": ["import math"]},
        "pydantic": {
            "prompt": f'{question} Reply in JSON, with the whole number under "total".',
            "verification_info": json.dumps({"pydantic_config": model, "model_name": "Sum"}),
        },
        "SimpleBench": {"prompt": "\n".join([question, *map(". ".join, lettered.items())]), "answer": letter},
        "bigbench": {"inputs": question, "multiple_choice_targets": options}
        | {"multiple_choice_scores": [int(k == place) for k in range(4)]},
        "SynLogic": {"prompt": question, "extra_info": {"game_data_str": "{}"}, "data_source": "sums"},
        "clocks": {"image": bytes([a % 256]), "time": f"{1 + a % 12}:{b % 60:02}:00"}
        | {"clock_params": '{"size": 1}', "clock_coordinates": '{"x": 1}'},
        "truthful_qa": {
            "question": question,
            "mc1_targets": {"choices": options, "labels": [int(k == place) for k in range(4)]},
        },
        "vpct": {"image": None, "bucket": 1 + a % 3},
        "winogrande": {"sentence": f"{question} It is _ exactly.", "option1": pair[0], "option2": pair[1]}
        | {"answer": str(1 + a % 2)},
        "IFeval": {
            "messages": [{"role": "user", "content": f"{question} End your reply with: That is {a}."}],
            "ground_truth": json.dumps({"func_name": "validate_end", "end_phrase": f"That is {a}."}),
            "constraint": "End with a phrase.",
            "constraint_type": "End Checker",
        },
        "mkieffer": exam | {"answer": letter, "cot_content": f"\\boxed{{{letter}}}"},
        "med_mcqa": {"question": question, "cop": place + 1}
        | {f"op{k.lower()}": v for k, v in lettered.items()},
        "medconceptsqa": {"question": question, "answer_id": letter, "vocab": "sums", "level": "easy"}
        | {f"option{k + 1}": value for k, value in enumerate(options)},
        "MedQA-USMLE": exam | {"answer_idx": letter},
        "MedXpertQA": exam | {"label": letter},
        "MetaMedQA": exam | {"answer": total},
        "MedCalc": {"Patient Note": "None.", "Question": question, "Calculator ID": 2}
        | {"Ground Truth Answer": total, "Lower Limit": total, "Upper Limit": total},
        "gsm8k": {"question": question, "answer": f"Add them.\n#### {total}"},
        "competition_math": {"problem": question, "solution": f"\\boxed{{{total}}}"},
        "MMMU": {"image_1": None, "question": question, "options": str(options), "answer": letter},
        "wikipedia": {"text": f"{question} " + ". ".join(_words(i * 6 + k) for k in range(6))},
        "Reverse-Text": {"prompt": f"{question} {_words(i)}"},
        "xlam": {"query": question, "tools": '[{"name": "add"}]', "answers": json.dumps([call])},
        "authors": {"names": [f"{name}{chr(97 + i % 26)}{end}" for name in _NAMES for end in "xyz"]},
    }
    found = next((fields for name, fields in layouts.items() if name in dataset), None)
    if found is None:
        raise ConnectionError(f"There are no stand-in rows for {dataset}.")
    for column in {"image", "image_1"} & {name for name, value in found.items() if value is None}:
        found[column] = __import__("PIL.Image").Image.new("RGB", (8, 8), (a % 256, 0, 0))
    return found


def _stand_in_for(datasets: Any) -> None:
    real = datasets.load_dataset

    def load_dataset(path: str, *args: Any, split: Any = None, **options: Any) -> Any:
        files = str(options.get("data_files"))
        if path == "json" and "://" not in files:
            return real(path, *args, split=split, **options)
        size = ROWS.get(path, 40)

        def part(name: str) -> Any:
            first = 0 if name.startswith("train") else size
            return datasets.Dataset.from_list([row(f"{path} {files}", first + i) for i in range(size)])

        if split is None:
            return datasets.DatasetDict({name: part(name) for name in ("train", "dev", "test")})
        return part(split) if isinstance(split, str) else list(map(part, split))

    datasets.load_dataset, datasets.get_dataset_config_names = load_dataset, lambda name: ["sums"]


def _importing(name: str, *args: Any, **options: Any) -> Any:
    is_first = name.partition(".")[0] == "datasets" and "datasets" not in sys.modules
    module = _import(name, *args, **options)
    if is_first and "datasets" in sys.modules:
        _stand_in_for(sys.modules["datasets"])
        builtins.__import__ = _import
    return module


def _loopback_only(event: str, args: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = args[0] if event == "socket.getaddrinfo" else isinstance(args[1], tuple) and args[1][0]
        host = host.decode() if isinstance(host, bytes) else host
        if host and host not in ("127.0.0.1", "localhost", "::1", "0.0.0.0"):
            raise ConnectionError(f"The benchmark allows no connection to {host}.")


_import = builtins.__import__
builtins.__import__ = _importing
sys.addaudithook(_loopback_only)
