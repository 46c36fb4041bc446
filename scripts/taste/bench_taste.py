"""The `assistant` recipe on a written taste, beside prompting, SFT and DPO. Its steps, in order:

ask      sample the next questions into DIR/questions.txt, for a reader to answer in DIR/answers.txt
answer   take those answers. Do these two twice, or else `replay` the answers that the taste has stored
tune     warm start, reward model and PPO
dpo      TRL's DPO from the same warm start
sample   each system's replies to the held-out prompts, and the blind sheet DIR/judging.txt
score    the figures, from a reader's DIR/verdicts.txt

python scripts/taste/bench_taste.py shop DIR replay tune dpo sample
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import sheets
import systems

from preftune import Run, export_picks, import_picks, run_stage
from preftune.data.files import read_json
from preftune.report.intervals import wilson_interval
from preftune.report.text_stats import text_stats
from preftune.run.plan import Plan
from preftune.run.recipes import parse_overrides

MOST_WRITTEN = 30  # of the 100 answers: more would not fit in half an hour


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.taste, self.folder = options, Path(__file__).with_name(options.taste), options.dir
        self.rubric = (self.taste / "rubric.txt").read_text("utf-8").strip()

    @property
    def run(self) -> Run:
        settings = {"prompts.source": self.taste / "prompts.txt", "prompts.system": self.rubric}
        return Run.create("assistant", self.folder / "run", settings | parse_overrides(self.options.set))

    def ask(self) -> None:
        run_stage(run := self.run, "sample")
        writes = MOST_WRITTEN - sum(pick.written for pick in Plan(run).picks)
        (self.folder / "questions.txt").write_text(sheets.question_sheet(run, writes), "utf-8")

    def answer(self) -> None:
        sheets.take_answers(run := self.run, self.folder / "answers.txt")
        export_picks(run, self.folder / "answers.jsonl")

    def replay(self) -> None:
        import_picks(self.run, self.taste / "answers.jsonl")

    def tune(self) -> None:
        for stage in ("reward", "ppo"):
            run_stage(self.run, stage)

    def dpo(self) -> None:
        systems.train_dpo(self.run, self.folder / "dpo", self.options.dpo_lr, self.options.dpo_beta)

    def sample(self) -> None:
        replies = self._replies()
        for name in self.options.systems:
            system, _, temperature = name.partition("@")
            replies[name] = systems.replies(self.run, system, self.folder / "dpo", float(temperature or 0))
            (self.folder / "replies.json").write_text(
                json.dumps(replies, indent=1, ensure_ascii=False), "utf-8"
            )
        (self.folder / "judging.txt").write_text(sheets.judging_sheet(self.rubric, replies), "utf-8")

    def score(self) -> None:
        replies = self._replies()
        verdicts = sheets.read_verdicts(replies, self.folder / "verdicts.txt")
        stats = {name: text_stats([reply.text for reply in own.values()]) for name, own in replies.items()}
        print("| system | ours wins against it | usable unchanged | ends properly | words | variety |")
        print("|---" * 6 + "|")
        for name, own in replies.items():
            places = [(verdict.places["ours"], verdict.places[name]) for verdict in verdicts]
            cells = [
                _rate([(ours < theirs) + (ours == theirs) / 2 for ours, theirs in places]) * (name != "ours"),
                _rate([name in verdict.usable for verdict in verdicts]),
                _rate([reply.complete for reply in own.values()]),
                f"{stats[name].words:.0f}",
                f"{stats[name].diversity / stats['untuned'].diversity:.2f}x",
            ]
            print(f"| {name} | {' | '.join(cells)} |")

    def _replies(self) -> sheets.Replies:
        saved = read_json(path) if (path := self.folder / "replies.json").exists() else {}
        return {name: {p: sheets.Written(*reply) for p, reply in own.items()} for name, own in saved.items()}


def _rate(outcomes: list[float]) -> str:
    low, high = wilson_interval(fmean(outcomes), len(outcomes))
    return f"{fmean(outcomes):.0%} ({100 * low:.0f} to {100 * high:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("taste", choices=["shop", "tutor", "fiction"])
    parser.add_argument("dir", type=Path)
    parser.add_argument(
        "steps", nargs="+", choices=["ask", "answer", "replay", "tune", "dpo", "sample", "score"]
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--systems", nargs="+", default=systems.SYSTEMS, help="NAME or NAME@TEMPERATURE")
    parser.add_argument("--dpo-lr", type=float, default=1e-4)
    parser.add_argument("--dpo-beta", type=float, default=0.1)
    benchmark = Benchmark(options := parser.parse_args())
    for step in options.steps:
        getattr(benchmark, step)()


if __name__ == "__main__":
    main()
