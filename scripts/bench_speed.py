"""preftune beside TRL and transformers: the same work, one after the other, each in a process of its own.

    python scripts/bench_speed.py                     # ppo, long, sample and reward
    python scripts/bench_speed.py ppo --model HuggingFaceTB/SmolLM2-135M-Instruct --mixed-lengths --lora 16
    python scripts/bench_speed.py candidates --model HuggingFaceTB/SmolLM2-360M-Instruct --gguf FILE
    python scripts/bench_speed.py race --model distilbert/distilgpt2
    python scripts/bench_speed.py --wheels DIR        # offline, on random weights of GPT-2's shape

For the offline form, first fill DIR: `pip download --no-deps -d DIR trl==1.12.0`, and the same for `trl`.
`--gguf` is the same model at the same precision, for llama.cpp's `llama-batched-bench` on the PATH.
Build that for this CPU: conda-forge's is ten times slower than Ollama's build of the same kernels.
Each TRL gets a venv that adds only itself, so that all sides run on one PyTorch and one transformers.
"""

import argparse
import json
import math
import os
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
from random_models import random_encoder, random_gpt2
from transformers import AutoConfig, AutoModelForCausalLM

from preftune.compute.device import choose_placement
from preftune.config import Reward
from preftune.run.recipes import read_config

WORKERS = Path(__file__).resolve().parent / "speed"
PEERS = {"old": "trl==1.12.0", "new": "trl"}
TABLES = ("ppo", "long", "sample", "reward", "candidates", "race")
LIKE_FOR_LIKE = {"ppo.critic": "separate", "reward.kind": "full"}
RACE_ENCODER = read_config("quickstart")[1]["reward.encoder"]
RACE_BATCH, RACE_STEPS = 32, 44
# Side, job and the settings to try.
RACERS: dict[str, tuple[str, str, list[dict[str, float]]]] = {
    "preftune": ("ours", "race", [{}]),
    "TRL DPO": (
        "new",
        "race_dpo",
        [{"learning_rate": 2e-4}, {"learning_rate": 1e-4, "per_device_train_batch_size": 8}],
    ),
    "TRL RewardTrainer and GRPO": ("new", "race_grpo", [{"learning_rate": 2e-4}]),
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
    encoder: str
    lora: int
    precision: str

    def __post_init__(self) -> None:
        self.placement = choose_placement(precision=self.precision)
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
            "lora": self.lora,
            "bf16": self.placement.dtype == torch.bfloat16,
            "started_at": time.time(),
        }
        ours_only = (
            () if side == "ours" else ("OMP_WAIT_POLICY", "THP_MEM_ALLOC_ENABLE")
        )  # preftune sets them
        env = {key: value for key, value in os.environ.items() if key not in ours_only}
        done = subprocess.run(
            [*command, json.dumps(job)], capture_output=True, text=True, cwd=self.scratch, env=env
        )
        if done.returncode:
            print(f"{side} failed with status {done.returncode}: {done.stderr[-1500:]}")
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
            result = self.run(
                entry.side,
                options=entry.options,
                mixed_lengths=self.mixed_lengths,
                encoder=self.encoder,
                **job,
            )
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
            Entry("preftune, with its value head, reward head and encoder", "ours", {}, 14.67),
            Entry("the same with 4 replies a prompt", "ours", {"ppo.samples_per_prompt": 4}, 14.67, 0.25),
        ]
        self.table("PPO episodes, 4 epochs", entries, head_passes=10, replies=1, kind="ppo", **job)

    def candidates(self, gguf: str | None) -> None:
        entries = [Entry("transformers generate", "new", {}, 1), Entry("preftune", "ours", {}, 1, 0.25)]
        job = {"kind": "sample", "batch": 1, "steps": 3, "prompt_tokens": 64, "reply_tokens": 128}
        self.table("One question of 4 candidates", entries, 1, 4, **job)
        if gguf:  # it draws no tokens, which favours it a little
            command = [
                "llama-batched-bench",
                "-m",
                gguf,
                "-t",
                str(torch.get_num_threads()),
                "-c",
                "1024",
                "-kvu",
            ]
            shape = ["-pps", "-npp", "64", "-ntg", "128", "-npl", "4", "--output-format", "jsonl"]
            done = subprocess.run([*command, *shape], capture_output=True, text=True, check=True)
            print(f"| llama.cpp | {1 / json.loads(done.stdout.strip().splitlines()[-1])['t']:.3g} |")

    def race(self, limit: float, seeds: int) -> None:
        """The peers' settings are tried on the first seed, and the quickest runs the other seeds."""
        print("\nSeconds from the picks to a 90% win rate within 10 nats (seen, seconds, win rate, KL)\n")

        def attempt(name: str, settings: dict[str, float], seed: int) -> float:
            (side, kind, _), job = RACERS[name], {"batch": RACE_BATCH, "steps": RACE_STEPS, "seed": seed}
            result = self.run(
                side, kind=kind, limit_seconds=limit, options=settings, encoder=RACE_ENCODER, **job
            )
            seconds = result and result["seconds"]
            outcome = f"{seconds:.0f} s" if seconds else "not reached"
            print(f"{name} {settings}, seed {seed}: {outcome} {result and result['checks']}", flush=True)
            return seconds or math.inf

        for seed in range(seeds):
            attempt("preftune", {}, seed)
        tries = [
            (name, settings)
            for name, (side, _, grid) in RACERS.items()
            if side != "ours"
            for settings in grid
        ]
        name, settings = min(tries, key=lambda each: attempt(each[0], each[1], 0))
        for seed in range(1, seeds):
            attempt(name, settings, seed)


def matmul_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the quickest of several large products."""
    size, times = 8192 if device.type == "cuda" else 2048, []
    matrix = torch.randn(size, size, device=device).to(dtype)
    for _ in range(20):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--mixed-lengths", action="store_true")
    parser.add_argument("--wheels", type=lambda path: Path(path).resolve())
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK")
    parser.add_argument("--gguf")
    parser.add_argument("--batch", type=int, help="of the ppo table")
    parser.add_argument("--race-limit", type=float, default=300, help="seconds for each contender")
    parser.add_argument("--race-seeds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no such table: {min(unknown)}")
    tables = options.tables or TABLES[:4]
    with tempfile.TemporaryDirectory() as scratch:
        model = random_gpt2(Path(scratch, "gpt2")) if options.wheels else options.model
        encoder = random_encoder(Path(scratch, "encoder")) if options.wheels else Reward().encoder
        given = options.wheels, options.mixed_lengths, encoder, options.lora, options.precision
        bench = Bench(Path(scratch), model, *given)
        device, dtype, _ = bench.placement
        print(f"{model} on {device} in {dtype}: ceiling {bench.ceiling / 1e9:.0f} GFLOP/s")
        on_gpu = bench.placement.device.type == "cuda"
        short, batch = {"prompt_tokens": 64, "reply_tokens": 24}, 64 if on_gpu else 16
        if "ppo" in tables:
            for size in [options.batch] if options.batch else (64, 512) if on_gpu else [16]:
                bench.ppo(min(size, 256), batch=size, steps=6 if on_gpu else 3, **short)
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
        if "candidates" in tables:
            bench.candidates(options.gguf)
        if "race" in tables:
            bench.race(options.race_limit, options.race_seeds)


if __name__ == "__main__":
    main()
