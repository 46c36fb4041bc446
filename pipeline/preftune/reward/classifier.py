"""A Hugging Face sequence classifier as a scorer of replies."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification

from preftune.config import Scoring
from preftune.data.conversations import as_text
from preftune.errors import PreftuneError
from preftune.labels.functions import Function, load_function
from preftune.labels.scorers import Scorer
from preftune.reward.encoder import Reader


def load_scorer(settings: Scoring, device: torch.device, given: Function | None = None) -> Scorer:
    """The classifier or the function that `settings` names. `given` is the function, if it is a callable."""
    if settings.kind == "function":
        return load_function(settings.function, given)
    return Classifier(settings, device)


class Classifier(Reader):
    """Scores by the log-odds of one label, or by the model's output if it has only one.

    It runs in fp32: confident classifiers tell their best candidates apart by less than bf16 resolves.
    """

    def __init__(self, settings: Scoring, device: torch.device) -> None:
        super().__init__(AutoModelForSequenceClassification, settings.classifier, device)
        self.with_prompt = settings.with_prompt
        labels = {name.casefold(): int(index) for index, name in self.model.config.id2label.items()}
        if len(labels) > 1 and settings.label.casefold() not in labels:
            raise PreftuneError(
                f"set `label` to the class of {settings.classifier} that you prefer: "
                f"one of {', '.join(self.model.config.id2label.values())}"
            )
        self.label = labels.get(settings.label.casefold(), 0)

    def __call__(self, prompts: Sequence[str], replies: Sequence[str]) -> list[float]:
        texts = [as_text(p) + r if self.with_prompt else r for p, r in zip(prompts, replies, strict=True)]
        logits = self.read(texts, lambda outputs, mask: outputs.logits).cpu()
        others = logits[:, torch.arange(logits.shape[1]) != self.label]
        return (logits[:, self.label] - (others.logsumexp(1) if others.shape[1] else 0)).tolist()
