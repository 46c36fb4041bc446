"""Where a saved reward model finds the pretrained models that it reads, and keeps no copy of."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from preftune.digest import digest, file_digest
from preftune.errors import PreftuneError
from preftune.lm.loading import hub_revision


class Pointer(NamedTuple):
    name: str
    revision: str | None  # a Hub model's commit
    weights: str | None = None  # a folder's digest
    relative: str | None = None  # from the reward model's folder, for a project that has moved

    @classmethod
    def to(cls, name: str, origin: Path) -> Self:
        if not Path(name).is_dir():
            return cls(name, hub_revision(name))
        relative = None
        with suppress(ValueError):  # another drive
            relative = os.path.relpath(name, origin.resolve())
        return cls(name, None, _weights_digest(Path(name)), relative)

    def found_from(self, origin: Path) -> str:
        """The name to load it by."""
        if not self.weights:
            return self.name
        for place in dict.fromkeys([(origin / (self.relative or "")).resolve(), Path(self.name)]):
            if _weights_digest(place) == self.weights:
                return str(place)
        raise PreftuneError(f"the reward model in {origin} reads {self.name}, which has changed or gone")


def _weights_digest(folder: Path) -> str:
    return digest(sorted(map(file_digest, folder.glob("*.safetensors"))))
