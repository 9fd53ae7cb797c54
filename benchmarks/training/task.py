"""Prompts of a given length, with a reward that is noise, so that no group is flat."""

import zlib
from random import Random

import envyard as ey

WORDS = "river stone cloud apple green slow under every house paper light seven".split()


def questions(words: int, ask: str) -> list[str]:
    return [" ".join([ask, *Random(number).choices(WORDS, k=words)]) for number in range(64)]


def noise(reply: str) -> float:
    return zlib.crc32(reply.encode()) / 2**32


def load_environment(words: int, ask: str) -> ey.Environment:
    return ey.SingleTurnEnv([{"question": each} for each in questions(words, ask)], ey.Rubric([noise]))
