"""Each stage's peak memory and the disk that it adds, from the models' sizes. No weights are loaded."""

from pathlib import Path

from preftune.compute import memory
from preftune.compute.device import placement
from preftune.config import CANDIDATES, Scoring
from preftune.lm.chat import encode_prompts
from preftune.lm.loading import load_skeleton, load_tokenizer
from preftune.lm.narrow import MAX_PACKED_BYTES
from preftune.lm.packing import shared_opening
from preftune.lm.sampling import BATCH, SMALL_BATCH
from preftune.lm.size import Size
from preftune.lm.token_head import ACCELERATOR_CHUNK_ROWS, CHUNK_ROWS
from preftune.reward.head import EXACT_BYTES
from preftune.reward.surface import SURFACE_VIEWS
from preftune.run.needs import Stage
from preftune.run.plan import Plan

RUNTIME = 1100 << 20  # Python and its libraries, or CUDA's own
ACTIVATIONS = 1.2  # numbers that a token keeps for the backward pass, for each unit of `Size.widths`
HEAP_HOLES = 1.5  # unless `return_freed_memory` acts
TOKENIZER_BYTES, REPORT_BYTES, BYTES_A_TOKEN = 3_500_000, 150_000, 5
SAMPLED_PROMPTS = 64


class Space:
    """In bytes. Memory is the GPU's, if the run has one."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config = plan, (config := plan.config)
        self.size, self.trunk = Size.of(config.model), load_skeleton(config.model)
        self.device, dtype, _ = placement(config)
        self.width, self.is_cpu = dtype.itemsize, self.device.type == "cpu"
        self.loaded = 4 if self.width == 4 else 4 + self.width  # a weight in fp32, and its rounded copy
        self.trained = config.lora.rank * self.size.widths or self.size.blocks
        tokenizer = load_tokenizer(config.model, config.chat)
        prompts = encode_prompts(tokenizer, plan.run.prompts.train[:SAMPLED_PROMPTS])
        self.prompt, self.opening = sum(map(len, prompts)) / len(prompts), shared_opening(prompts)
        self.picks = max(config.labels.total, len(plan.imported))
        self.tunes_trunk = config.reward.tunes_trunk(self.picks)

    def memory(self, stage: Stage) -> int:
        config, ppo, model = self.config, self.config.ppo, self._model()
        match stage:
            case "warm_start":
                held = model + self._training(self._tokens(config.warm_start.batch, 1))
            case "sample":
                held = model * (2 if self.plan.progress and not config.lora.rank else 1) + self._sampling()
            case "reward":
                held = max(model + self._sampling(), self._fitting())
            case "ppo":
                critics, siblings = 2 if ppo.critic == "separate" else 1, ppo.samples_per_prompt
                training = critics * self._training(self._tokens(ppo.batch / siblings, siblings))
                # Of ρ, of a critic, and of the guard's last two.
                copies = (critics + 2 * self.is_cpu) * self.trained * self.width
                held = model + training + copies + self._reward_model()
            case "eval":
                held = model * (1 if config.lora.rank else 2) + self._sampling()
            case _:
                held = 0
        return int(RUNTIME + held + self._classifier(config.labeler) * (stage in ("label", "ppo", "eval")))

    def disk(self, stage: Stage) -> int:
        config, size, rounds = self.config, self.size, max(1, len(self.plan.rounds) - self.plan.rounds_done)
        match stage:
            case "warm_start":
                return 4 * self.trained if config.lora.rank else 4 * size.weights + TOKENIZER_BYTES
            case "sample":
                tokens = self.prompt + CANDIDATES * config.sampling.max_tokens
                return int(self.plan.missing_labels() * BYTES_A_TOKEN * tokens)
            case "reward":
                copies = rounds if self.tunes_trunk else 1
                return int(copies * self._own_reward_weights() * self.width + TOKENIZER_BYTES)
            case "ppo":  # the model, a version a round, and a checkpoint of Adam's state and the guard's
                copies = 4 * rounds + 4 * bool(config.lora.rank) + 12 + self.width
                is_local = Path(config.model).is_dir() and not self.plan.records.ppo  # then a copy is kept
                whole = (4 + size.stored * is_local) * size.weights
                return whole + copies * self.trained + 2 * TOKENIZER_BYTES
        return REPORT_BYTES if stage == "eval" else 0

    def _tokens(self, prompts: float, replies: int) -> float:
        own = self.prompt - self.opening + replies * self.config.sampling.max_tokens
        return self.opening + prompts * own

    def _model(self) -> float:
        size, width = self.size, self.width
        if self.config.lora.rank:
            narrowest = min(size.stored, width)
            weights = size.blocks * size.stored + size.tables * 4
        else:
            narrowest = width
            weights = size.weights * self.loaded
        is_packed = self.is_cpu and size.blocks * narrowest <= MAX_PACKED_BYTES
        return weights + size.head * width + is_packed * size.blocks * narrowest

    def _sampling(self) -> float:
        prompts = (self.config.sampling.batch or BATCH.get(self.device.type, SMALL_BATCH)) // CANDIDATES
        tokens = max(1, prompts) * (self.prompt + CANDIDATES * self.config.sampling.max_tokens)
        a_token = memory.cache_bytes_a_token(self.trunk.config, self.width)
        return min(tokens * a_token, memory.cache_room(self.device)) + self._logits(CANDIDATES * prompts)

    def _training(self, tokens: float, trained: float = 0) -> float:
        """Gradients, Adam's state, and a microbatch's activations."""
        settings, size, config = self.config.memory, self.size, self.trunk.config
        tokens = min(tokens, memory.microbatch_tokens(config, self.device, settings.microbatch_tokens))
        kept = 2 / config.get_text_config().num_hidden_layers if settings.gradient_checkpointing else 1
        is_large = self.config.lora.rank and size.blocks * size.stored > memory.LARGE_BYTES
        holes = HEAP_HOLES if self.is_cpu and not is_large else 1
        activations = tokens * size.widths * ACTIVATIONS * self.width * min(1, kept) * holes
        rows = min(tokens, CHUNK_ROWS.get(self.device.type, ACCELERATOR_CHUNK_ROWS))
        return 12 * (trained or self.trained) + activations + self._logits(rows)

    def _fitting(self) -> float:
        width = 3 * self.size.head / self.size.vocabulary + sum(SURFACE_VIEWS)
        exact = 4 * CANDIDATES * self.picks * width
        features = 2 * exact if exact <= EXACT_BYTES else exact / 2 + EXACT_BYTES
        tokens = self._tokens(self.config.reward.batch, 2 * CANDIDATES)
        training = self._training(tokens, self.size.blocks) if self.tunes_trunk else 0
        shared = 0 if self._own_reward_weights() else self._model()
        return shared + self._reward_model() + max(features, training)

    def _reward_model(self) -> float:
        settings = self.config.reward
        encoder = 4 * Size.of(settings.encoder).blocks if settings.uses_encoder else 0
        return self._own_reward_weights() * self.loaded + encoder + self._classifier(settings)

    def _own_reward_weights(self) -> float:
        settings, size = self.config.reward, self.size
        if not settings.is_learned or (self.config.lora.rank and not self.tunes_trunk):
            return 0
        return size.head + size.blocks * (1 if settings.kind == "full" else settings.depth)

    def _logits(self, rows: float) -> float:
        return 3 * rows * self.size.vocabulary * self.width

    @staticmethod
    def _classifier(settings: Scoring) -> int:
        return 4 * Size.of(settings.classifier).weights if settings.kind == "classifier" else 0
