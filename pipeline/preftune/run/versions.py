"""Every tuned model that a run has made, with its settings, its results and the means to bring it back.

versions/N.json lists a version's files by digest, and versions/files holds each distinct file once.
In place of the model's weights, a version keeps only those that were trained, and knows its base.
"""

import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from preftune.data.files import replacing, write_json
from preftune.errors import PreftuneError
from preftune.results import Result, Version
from preftune.run.folder import EDITABLE, RunFolder
from preftune.run.state import Files, Records, Saved, TuningRecord


class Manifest(Result):
    made: str
    saved: Saved
    records: Records
    trained: str | None = None  # the digest of the trained weights and the tuner's notes
    base: Files | str | None = None  # a folder's files or a Hub commit; None if the model is kept whole

    @property
    def tuning(self) -> TuningRecord:
        assert self.records.ppo
        return self.records.ppo

    def files(self) -> Files:
        """Those of the run that are kept as they are."""
        return {name: d for name, d in self.records.files().items() if not (self.base and is_weights(name))}

    def digests(self) -> set[str]:
        base = self.base if isinstance(self.base, dict) else {}
        exported = (self.tuning.files.get(f"policy/{name}") for name in EDITABLE)  # before the evaluation
        return {*self.files().values(), *base.values(), *filter(None, [self.trained, *exported])}


def is_weights(name: str) -> bool:
    return name.startswith("policy/model") and ".safetensors" in name


class Versions:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.folder = run, run.folder / "versions"

    def numbers(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("*.json") if path.stem.isdecimal())

    def manifest(self, number: int) -> Manifest:
        if number not in (numbers := self.numbers()):
            others = f"it has {', '.join(map(str, numbers))}" if numbers else "it has none yet"
            raise PreftuneError(f"{self.run.folder} has no version {number}: {others}")
        return self.run.read(f"versions/{number}.json", Manifest)

    def path(self, digest: str) -> Path:
        return self.folder / "files" / digest

    def holds(self, digest: str) -> bool:
        return self.run.hasher.matches(self.path(digest), digest)

    def can_rebuild(self, manifest: Manifest) -> bool:
        """Whether all that its model needs is here."""
        base = manifest.base.values() if isinstance(manifest.base, dict) else ()
        files = (d for name, d in manifest.files().items() if name in manifest.tuning.files)
        return all(map(self.holds, [*base, *files, *filter(None, [manifest.trained])]))

    def add_file(self, source: Path, may_share: bool = False) -> str:
        """Returns its digest. A shared file takes no more room, but an edit in place would change both."""
        if not self.holds(digest := self.run.hasher.file(source)):
            self.path(digest).parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path(digest)) as partial:
                (link_or_copy if may_share else shutil.copyfile)(source, partial)
        return digest

    def write(self, manifest: Manifest, out: Path) -> None:
        """Into the scratch folder `out`, whose files count before the run's own."""
        for name, digest in manifest.files().items():
            source = out / name if (out / name).exists() else self.run.folder / name
            if self.run.hasher.matches(source, digest):
                self.add_file(source, may_share=name.startswith("reward/"))  # the picks can make that again
        (out / "versions").mkdir(exist_ok=True)
        write_json(out / "versions" / f"{manifest.tuning.version}.json", manifest.model_dump(mode="json"))

    def describe(self) -> list[Version]:
        manifests, current = list(map(self.manifest, self.numbers())), self.run.state.records.ppo
        users = Counter(digest for manifest in manifests for digest in manifest.digests())
        return [
            Version(
                number=manifest.tuning.version,
                is_current=bool(current and current.version == manifest.tuning.version),
                made=manifest.made,
                settings=manifest.saved.at(self.run.folder),
                labels=len(manifest.tuning.course.basis.keys.split()),
                tuning=manifest.tuning.result,
                eval=manifest.records.eval.result if manifest.records.eval else None,
                size=_size(self.path(digest) for digest in manifest.digests() if users[digest] == 1),
            )
            for manifest in manifests
        ]

    def prune(self, numbers: Iterable[int]) -> int:
        """Returns the bytes that were freed."""
        doomed, current = [self.manifest(n).tuning.version for n in set(numbers)], self.run.state.records.ppo
        if current and current.version in doomed:
            raise PreftuneError(f"version {current.version} is the one in policy/: restore another first")
        kept = {digest for n in self.numbers() if n not in doomed for digest in self.manifest(n).digests()}
        for number in doomed:
            (self.folder / f"{number}.json").unlink()
        unused = [path for path in self.folder.glob("files/" + "[0-9a-f]" * 32) if path.name not in kept]
        freed = _size(unused)
        for path in unused:
            path.unlink()
        return freed


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # not every file system has links
        shutil.copyfile(source, target)


def _size(paths: Iterable[Path]) -> int:
    """A file that is shared with the run's current ones takes no room of its own."""
    return sum(stat.st_size for stat in map(Path.stat, filter(Path.exists, paths)) if stat.st_nlink == 1)
