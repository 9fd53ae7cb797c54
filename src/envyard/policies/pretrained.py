"""Loading a transformers model and its tokenizer, with errors that a user can act on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from envyard.core.errors import UsageError, one_line, require


def best_device() -> str:
    torch = require("torch", "local")
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def load_tokenizer(name: str) -> Any:
    with _loading(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.chat_template:
        raise UsageError(f'"{name}" has no chat template. Choose an instruction-tuned model.')
    return tokenizer


def load_model(name: str, dtype: str, **options: Any) -> Any:
    with _loading(name) as transformers:
        options = {"dtype": dtype, "trust_remote_code": False, **options}
        return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def context_length(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    transformers = require("transformers", "local")
    transformers.logging.set_verbosity_error()
    if not os.isatty(2):
        transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        raise UsageError(
            f'The model "{name}" is not a model\'s folder, and could not be loaded from the '
            f"Hugging Face hub or its cache ({one_line(error, 300)})"
        ) from error
