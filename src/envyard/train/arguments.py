"""From a training config to TRL's arguments."""

import dataclasses
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from peft import LoraConfig
from trl import GRPOConfig

from envyard.core.errors import UsageError, refuse_unknown
from envyard.core.text import log
from envyard.policies.pretrained import best_device
from envyard.train.config import Config

_OURS = {  # fields of GRPOConfig, and what sets them instead
    "output_dir": "-o",
    "max_steps": "steps",
    "num_train_epochs": "steps",
    "seed": "seed",
    "num_generations": "group_size",
    "per_device_train_batch_size": "micro_batch_size",
    "gradient_accumulation_steps": "tasks_per_step",
    "max_completion_length": "max_tokens",
    "temperature": "temperature",
    "learning_rate": "learning_rate",
    "mask_truncated_completions": "mask_overlong",
    "use_vllm": "vllm",
    "vllm_mode": "vllm",
    "save_steps": "save_every",
    "save_strategy": "save_every",
    "save_total_limit": "keep_checkpoints",
    "eval_strategy": "[eval]",
    "eval_steps": "[eval]",
}


def grpo_fields(config: Config, processes: int, on_gpu: bool) -> dict[str, Any]:
    """DAPO's loss and clipping, with a constant learning rate, so that a run can be made longer."""
    known = {field.name for field in dataclasses.fields(GRPOConfig)}
    for key in config.trl:
        if key in _OURS:
            raise UsageError(f'"{key}" cannot be set in [trl]. Use {_OURS[key]}.')
    refuse_unknown(config.trl, known, "There is no key in [trl] called")
    each, rest = divmod(config.tasks_per_step * config.group_size, processes)
    if rest:
        raise UsageError(f"tasks_per_step times group_size must be a multiple of the {processes} processes.")
    micro = max(size for size in range(1, config.micro_batch_size + 1) if each % size == 0)
    usual_rate = 1e-4 if config.lora_rank else 1e-6
    vllm = config.vllm if config.vllm != "auto" else "colocate" if on_gpu and find_spec("vllm") else "off"
    return {
        "max_steps": config.steps,
        "seed": config.seed,
        "num_generations": config.group_size,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": each // micro,
        "max_completion_length": config.max_tokens,
        "temperature": config.temperature,
        "learning_rate": usual_rate if config.learning_rate is None else config.learning_rate,
        "lr_scheduler_type": "constant_with_warmup",
        "loss_type": "dapo",
        "epsilon_high": 0.28,
        "bf16": on_gpu,
        "activation_checkpointing": on_gpu,
        "disable_dropout": True,  # or the model in training would not be the one that was sampled
        "use_vllm": vllm != "off",
        "vllm_mode": "server" if vllm == "server" else "colocate",
        "vllm_server_host": "127.0.0.1",
        "vllm_max_model_length": config.max_length,
        "save_steps": config.save_every,
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    } | config.trl


def grpo_config(config: Config, folder: Path, processes: int) -> Any:
    on_gpu = best_device() == "cuda" and not config.trl.get("use_cpu")
    fields = grpo_fields(config, processes, on_gpu)
    if fields["use_vllm"] and not find_spec("vllm"):
        raise UsageError(f'vllm = "{config.vllm}" needs vLLM. Install "trl[vllm]", or set vllm = "off".')
    if on_gpu and config.vllm == "auto" and not fields["use_vllm"]:
        log.warning("vLLM is not installed, so rollouts come from transformers, which is much slower.")
    try:
        return GRPOConfig(**{"output_dir": str(folder), "use_cpu": best_device() == "cpu"} | fields)
    except (ValueError, TypeError) as error:
        raise UsageError(f"TRL refuses the settings: {error}") from None


def lora_config(config: Config) -> Any:
    if not config.lora_rank:
        return None
    rank = config.lora_rank
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
