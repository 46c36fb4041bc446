"""The race: from 256 picks to a 90% win rate against the untuned model within 10 nats, on held-out prompts.

One judge, written in plain transformers, checks every contender's weights off the clock.
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from work import DEVICE, OPENINGS, TEMPERATURE, Job, now

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WIN_RATE, NEAR, MAX_KL = 0.9, 0.8, 10.0
HELD_OUT, PICKS = 128, 256
CHECK_SECONDS = 40  # of training


class Goal:
    def __init__(self, job: Job) -> None:
        self.job, self.tokenizer = job, job.tokenizer()
        self.held_out = OPENINGS[::4][:HELD_OUT]
        self.prompts = [prompt for prompt in OPENINGS if prompt not in self.held_out]
        self.judge = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER).to(DEVICE)
        self.judge_tokenizer = AutoTokenizer.from_pretrained(CLASSIFIER)
        self.reference = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32).to(DEVICE)
        self.policy = copy.deepcopy(self.reference)
        self.before = torch.tensor([scores for _, _, scores in self._questions("held-out", self.held_out)])
        torch.manual_seed(job.seed)
        self.result: dict[str, Any] = {"seconds": None, "checks": []}
        self.spent, self.resumed_at = 0.0, 0.0

    @torch.no_grad()
    def score(self, replies: Sequence[str]) -> list[float]:
        """The log-odds that a reply is positive."""
        inputs = self.judge_tokenizer(list(replies), padding=True, return_tensors="pt").to(DEVICE)
        return self.judge(**inputs).logits.diff()[:, 0].tolist()

    def picks(self) -> list[tuple[str, list[str], int]]:
        """Prompts, candidates and the judge's choices: the same for every contender."""
        questions = self._questions("picks", self.prompts[:PICKS])
        return [(prompt, texts, scores.index(max(scores))) for prompt, texts, scores in questions]

    def start(self) -> None:
        self.resumed_at = now()

    def is_settled(self, seen: int, trunk_weights: Callable[[], Mapping[str, Tensor]]) -> bool:
        """Whether the goal is met, or is out of reach. `seen` counts episodes or pairs."""
        if not seen or now() - self.resumed_at < CHECK_SECONDS:
            return False
        self.spent += now() - self.resumed_at
        self.policy.base_model.load_state_dict(trunk_weights(), strict=False)
        inputs, replies = self._draw(self.policy, self.held_out)
        scores = torch.tensor(self.score(self.tokenizer.batch_decode(replies)))
        win_rate = float(((scores[:, None] - self.before).sign() / 2 + 0.5).mean())
        kl = None
        if win_rate >= NEAR:
            ours, theirs = (self._logprobs(model, inputs, replies) for model in (self.policy, self.reference))
            kl = float((ours - theirs).mean())
            self.result["seconds"] = self.spent if win_rate >= WIN_RATE and kl <= MAX_KL else None
        self.result["checks"].append((seen, round(self.spent), round(win_rate, 2), kl and round(kl, 1)))
        self.start()
        return bool(self.result["seconds"]) or (kl or 0) > 1.5 * MAX_KL or self.spent > self.job.limit_seconds

    def _questions(self, name: str, prompts: list[str]) -> list[Any]:
        """Each prompt with 4 replies of the untuned model and their scores. They are made only once."""
        if not (path := Path(f"{name}.json")).exists():
            torch.manual_seed(0)
            draws = [self.tokenizer.batch_decode(self._draw(self.reference, prompts)[1]) for _ in range(4)]
            groups, scores = zip(*draws, strict=True), zip(*map(self.score, draws), strict=True)
            path.write_text(json.dumps([*zip(prompts, groups, scores, strict=True)]))
        return json.loads(path.read_text())

    def _draw(self, model: Any, prompts: list[str]) -> tuple[Any, Tensor]:
        inputs = self.tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
        settings = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "eos_token_id": None}
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.job.bf16):
            output = model.generate(**inputs, **settings, max_new_tokens=self.job.reply_tokens)
        return inputs, output[:, inputs.input_ids.shape[1] :]

    @torch.no_grad()
    def _logprobs(self, model: Any, inputs: Any, replies: Tensor) -> Tensor:
        ids = torch.cat([inputs.input_ids, replies], 1)
        mask = torch.cat([inputs.attention_mask, torch.ones_like(replies)], 1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(
            ids, attention_mask=mask, position_ids=positions, logits_to_keep=replies.shape[1] + 1
        ).logits
        return (logits[:, :-1] / TEMPERATURE).log_softmax(-1).gather(2, replies[..., None]).sum((1, 2))
