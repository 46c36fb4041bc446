"""preftune beside TRL and transformers: the same work, one after the other, each in a process of its own.

    python scripts/bench_speed.py                     # every table
    python scripts/bench_speed.py ppo sample --model HuggingFaceTB/SmolLM2-135M-Instruct --mixed-lengths
    python scripts/bench_speed.py --wheels DIR        # offline, on random weights of GPT-2's shape

For the offline form, first fill DIR: `pip download --no-deps -d DIR trl==1.12.0`, and the same for `trl`.
Each TRL gets a venv that adds only itself, so that all sides run on one PyTorch and one transformers.
"""

import argparse
import itertools
import json
import site
import subprocess
import sys
import tempfile
import time
import venv
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

from preftune.compute.device import choose_placement
from preftune.data.prompt_sources import SHIPPED

WORKERS = Path(__file__).resolve().parent / "speed"
PEERS = {"old": "trl==1.12.0", "new": "trl"}
TABLES = ("ppo", "long", "sample", "reward", "learn")
LIKE_FOR_LIKE = {"ppo.critic": "separate", "reward.kind": "full"}
RACE_BATCH, RACE_RATES = 32, (2e-4, 1e-4)
# Side, job, the name of its learning rate, and other settings. Each is tried at every rate.
RACERS: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "preftune": ("ours", "learn", "ppo.lr", {}),
    "TRL GRPO": ("new", "learn_online", "learning_rate", {"method": "GRPO", "beta": 0.1}),
    "TRL RLOO": ("new", "learn_online", "learning_rate", {"method": "RLOO", "beta": 0.15}),
    "TRL 1.12.0 PPO": ("old", "learn_ppo", "learning_rate", {"kl_coef": 0.15, "num_ppo_epochs": 1, "lam": 1}),
}


class Entry(NamedTuple):
    name: str
    side: str  # ours, or a key of PEERS
    options: dict[str, Any]
    trunk_passes: float  # the forward passes over the batch that its design needs; a backward one counts 2
    prompt_share: float = 1  # of the prompts' tokens that it computes


@dataclass
class Bench:
    scratch: Path
    model: str
    wheels: Path | None
    mixed_lengths: bool

    def __post_init__(self) -> None:
        self.placement = choose_placement()
        self.ceiling = matmul_ceiling(*self.placement[:2])
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.model))
        self.trunk_weights = model.base_model.num_parameters(exclude_embeddings=True)
        self.head_weights = model.get_output_embeddings().weight.numel()

    def python(self, side: str) -> Path:
        if side == "ours":
            return Path(sys.executable)
        folder = self.scratch / side
        if not folder.exists():
            venv.create(folder)
            (packages,) = folder.glob("lib/*/site-packages")
            source = ["--no-index", "--find-links", str(self.wheels)] if self.wheels else []
            install = ["pip", "install", "-q", "--no-deps", "--target", str(packages), *source, PEERS[side]]
            subprocess.run([sys.executable, "-m", *install], check=True)
            (packages / "parent.pth").write_text("\n".join(site.getsitepackages()))
            print(f"{PEERS[side]}: {next(packages.glob('trl-*')).stem}")
        return folder / "bin" / "python"

    def run(self, side: str, **job: Any) -> dict[str, Any] | None:
        command = [str(self.python(side)), str(WORKERS / ("ours.py" if side == "ours" else "peers.py"))]
        job |= {
            "model": self.model,
            "bf16": self.placement.dtype == torch.bfloat16,
            "started_at": time.time(),
        }
        done = subprocess.run([*command, json.dumps(job)], capture_output=True, text=True, cwd=self.scratch)
        if done.returncode:
            print(f"{side} failed with status {done.returncode}: {done.stderr[-500:]}")
            return None
        return json.loads(done.stdout.splitlines()[-1])

    def table(self, title: str, entries: list[Entry], head_passes: int, replies: int, **job: Any) -> None:
        """The first entry is the peer. `replies` counts those that the design processes for each item."""
        print(f"\n{title}, {job['prompt_tokens']}+{job['reply_tokens']} tokens, batch {job['batch']}\n")
        print(
            "| | items/s | against the peer | peak GiB | start-up s | share of ceiling |\n" + "|---" * 6 + "|"
        )
        peer = None
        for entry in entries:
            result = self.run(entry.side, options=entry.options, mixed_lengths=self.mixed_lengths, **job)
            if result is None:
                continue
            peer = result if entry is entries[0] else peer
            prompt_tokens = job["prompt_tokens"] * entry.prompt_share * (5 / 8 if self.mixed_lengths else 1)
            work = self.trunk_weights * entry.trunk_passes * (prompt_tokens + job["reply_tokens"])
            work += self.head_weights * head_passes * job["reply_tokens"]
            rate = job["batch"] / result["seconds"]
            gain = f"{peer['seconds'] / result['seconds']:.1f}x" if peer else ""
            print(
                f"| {entry.name} | {rate:.3g} | {gain} "
                f"| {result['peak_gib']:.1f} | {result['startup']:.0f} "
                f"| {2 * work * replies * rate / self.ceiling:.0%} |",
                flush=True,
            )

    def ppo(self, peer_microbatch: int, **job: Any) -> None:
        split = {
            "per_device_train_batch_size": peer_microbatch,
            "local_rollout_forward_batch_size": peer_microbatch
            if job["prompt_tokens"] > 64
            else job["batch"],
            "gradient_accumulation_steps": job["batch"] // peer_microbatch,
        }
        entries = [
            Entry("TRL 1.12.0 PPOTrainer", "old", split, 27),
            Entry("preftune, like for like", "ours", LIKE_FOR_LIKE, 27),
            Entry("preftune, value head on the trunk", "ours", {}, 14.67),
            Entry("the same with 4 replies a prompt", "ours", {"ppo.samples_per_prompt": 4}, 14.67, 0.25),
        ]
        self.table("PPO episodes, 4 epochs", entries, head_passes=10, replies=1, kind="ppo", **job)

    def race(self, limit: float, rates: list[float]) -> None:
        """A peer is stopped once it is slower than the quickest peer so far."""
        print("\nSeconds of training to an 85% win rate within 10 nats (episodes, seconds, win rate, KL)\n")
        for (name, (side, kind, key, settings)), rate in itertools.product(RACERS.items(), rates):
            job = {"batch": RACE_BATCH, "steps": 1024 // RACE_BATCH, "options": settings | {key: rate}}
            if result := self.run(side, kind=kind, limit_seconds=limit, **job):
                seconds = result["seconds"]
                outcome = f"{seconds:.0f} s" if seconds else f"not within {limit:.0f} s"
                print(f"{name}, learning rate {rate:g}: {outcome} {result['checks']}", flush=True)
                limit = min(limit, seconds) if seconds and side != "ours" else limit


def matmul_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the quickest of several large products."""
    size, times = 8192 if device.type == "cuda" else 2048, []
    matrix = torch.randn(size, size, device=device).to(dtype)
    for _ in range(20):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def random_gpt2(folder: Path) -> str:
    """With a tokenizer of whole words, so that any reply keeps its length when it is read back."""
    config, words = (
        GPT2Config(bos_token_id=0, eos_token_id=0),
        SHIPPED["story-openings"].read_text("utf-8").split(),
    )
    vocabulary = list(dict.fromkeys(["<end>", *words, *(f"w{n}" for n in range(config.vocab_size))]))
    tokenizer = Tokenizer(
        models.WordLevel({w: n for n, w in enumerate(vocabulary[: config.vocab_size])}, "<end>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--mixed-lengths", action="store_true")
    parser.add_argument("--wheels", type=lambda path: Path(path).resolve())
    parser.add_argument("--race-limit", type=float, default=240, help="seconds for each contender")
    parser.add_argument("--race-rates", type=float, nargs="+", default=RACE_RATES, help="learning rates")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no such table: {min(unknown)}")
    tables = options.tables or TABLES[: -1 if options.wheels else None]  # the race needs real models
    with tempfile.TemporaryDirectory() as scratch:
        model = random_gpt2(Path(scratch, "gpt2")) if options.wheels else options.model
        bench = Bench(Path(scratch), model, options.wheels, options.mixed_lengths)
        print(f"{model} on {bench.placement.device}: ceiling {bench.ceiling / 1e9:.0f} GFLOP/s")
        on_gpu = bench.placement.device.type == "cuda"
        short, batch = {"prompt_tokens": 64, "reply_tokens": 24}, 64 if on_gpu else 16
        if "ppo" in tables:
            for size in (64, 512) if on_gpu else (16,):
                bench.ppo(min(size, 256), batch=size, steps=3, **short)
        if "long" in tables:
            bench.ppo(
                16 if on_gpu else 2, batch=32 if on_gpu else 4, steps=2, prompt_tokens=500, reply_tokens=75
            )
        if "sample" in tables:
            entries = [Entry("transformers generate", "new", {}, 1), Entry("preftune", "ours", {}, 1, 0.25)]
            bench.table(
                "Questions of 4 candidates", entries, 1, 4, kind="sample", batch=2 * batch, steps=4, **short
            )
        if "reward" in tables:
            entries = [Entry("TRL RewardTrainer", "new", {}, 4.5), Entry("preftune", "ours", {}, 3, 0.25)]
            bench.table(
                "Best-of-4 labels, full fine-tune",
                entries,
                0,
                4,
                kind="reward",
                batch=batch // 2,
                steps=4,
                **short,
            )
        if "learn" in tables:
            bench.race(options.race_limit, options.race_rates)


if __name__ == "__main__":
    main()
