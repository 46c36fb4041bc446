"""Scoring functions that need no model, for trying the pipeline out."""

import re

FEWEST_WORDS = 5
ADJECTIVE = re.compile(r"[a-z]{3,}(ful|ous|less|ish|ive|ic|ly)")
_SENSORY = """
    red blue green yellow white black grey gray brown pink purple golden silver pale dark bright dim
    tall small tiny huge large little long wide narrow deep thick thin round heavy sharp soft smooth rough
    cold warm hot cool wet dry sweet bitter sour fresh loud quiet silent old young empty wooden
    light shadow smoke rain snow wind sun moon sky fire water stone glass dust smell sound colour color
"""
SENSORY = frozenset(_SENSORY.split())


def variety(prompt: str, reply: str) -> float:
    """The number of different words in the reply."""
    return len(set(reply.lower().split()))


def descriptiveness(prompt: str, reply: str) -> float:
    """A rough stand-in for a reader: different words of the senses or shaped like adjectives.

    Longer words break ties.
    """
    words = set(re.findall(r"[a-z]+", reply.lower()))
    vivid = sum(word in SENSORY or bool(ADJECTIVE.fullmatch(word)) for word in words)
    return vivid + sum(map(len, words)) / max(1, len(words)) / 4


def plainness(prompt: str, reply: str) -> float:
    """Shorter words score higher. A reply of a few words or none is no answer."""
    words = re.findall(r"[a-z]+", reply.lower())
    return -sum(map(len, words)) / len(words) if len(words) >= FEWEST_WORDS else -10


def faithfulness(prompt: str, reply: str) -> float:
    """A rough stand-in for a summary's reader: how many different long words it shares with the text."""
    text, summary = (set(re.findall(r"[a-z]{5,}", part.lower())) for part in (prompt, reply))
    return len(summary & text) - len(summary - text) / 2
