"""Stable fingerprints and seeds."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A seed for one piece of work. Seeding by name and number leaves no random state to checkpoint."""
    return int(digest(*parts), 16) >> 1


def files_digest(paths: Iterable[Path]) -> str:
    """By name, size and time of change, so that large files cost nothing."""
    return digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(paths)])
