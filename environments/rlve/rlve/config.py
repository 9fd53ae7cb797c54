"""The YAML file that chooses environments and their curriculum."""

from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml
from msgspec import Struct

import envyard as ey

SHIPPED = ("starter", "paper")


class Entry(Struct, forbid_unknown_fields=True):
    weight: float = 1.0
    kwargs: dict[str, Any] | None = None


class Config(Struct):
    environments: dict[str, Entry | None] | list[str] | Literal["all"]
    reward_key: str = "accuracy"
    format_coef: float = 0.0
    use_controllers: bool = False
    initial_difficulty: int = 0
    difficulty_sliding_window_size: int = 1
    min_metric_to_increase_difficulty: float = 0.5
    min_prompts_before_difficulty_check: int = 8

    @property
    def curriculum(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__struct_fields__ if "difficulty" in name}


class Strict(yaml.SafeLoader):  # type: ignore[misc]
    """PyYAML would keep only the last of two entries with one name."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" stands twice', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_config(name: str) -> Config:
    path = Path(__file__).with_name(f"{name}.yaml") if name in SHIPPED else Path(name).expanduser()
    try:
        fields = yaml.load(path.read_bytes(), Strict)
        for key in fields.keys() - set(Config.__struct_fields__) if isinstance(fields, dict) else ():
            raise ey.UsageError.unknown("key", str(key), Config.__struct_fields__)
        config = msgspec.convert(fields, Config, strict=False)
        ey.Curriculum({name: 1}, **config.curriculum)  # which checks the settings
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ey.UsageError(f"{path}: {' '.join(str(error).split())}") from None
    return config
