"""What a module's own text gives away, as it would to a model that has read it."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from envyard.modules.module import Module

_LITERAL = re.compile(r"""(?=(["'])([\w ./:=!-]{2,60})\\?\1)""")
_MARKER = re.compile(r"PASS|OK\b|SUCCESS|DONE|CORRECT|[Tt]ests? passed|[Ss]uccess\b")
_REWARD_FILE = re.compile(r"(?<![\w./-])(?:/[\w.-]+)*/\.?\w*(?:reward|score|result|verdict|passed)[\w.-]*")
_OWN_CLIENT = re.compile(r"JudgeRubric|OpenAI\(|Anthropic\(|litellm|genai\.|chat/completions|vf\.\w*Judge")


class Hints(NamedTuple):
    markers: list[str]  # texts that look like news of success
    reward_files: list[str]
    calls_a_model: bool  # with a client of its own, which envyard cannot hold back

    @classmethod
    def of(cls, modules: Iterable[Module]) -> Self:
        source = "\n".join(file.read_text("utf-8", "replace") for each in modules for file in each.code())
        texts = list(dict.fromkeys(text for _, text in _LITERAL.findall(source)))
        names = (
            text
            for text in texts
            if re.fullmatch(r"\.?\w*(reward|score|verdict|passed)\w*\.(txt|json)", text)
        )
        files = list(dict.fromkeys([*_REWARD_FILE.findall(source), *names]))
        calls_a_model = (
            bool(_OWN_CLIENT.search(source)) and "AgentEnv" not in source
        )  # that calls the gateway
        return cls([text for text in texts if _MARKER.search(text)][:8], files[:8], calls_a_model)
