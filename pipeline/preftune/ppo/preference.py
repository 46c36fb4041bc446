"""The best-of-n loss that trains reward models. Scores are [question, candidate].

Questions with fewer candidates are padded with -inf.
"""

from torch import Tensor
from torch.nn.functional import cross_entropy


def choice_loss(scores: Tensor, best: Tensor) -> Tensor:
    """The mean of -log(exp r(x, y_b) / Σ_i exp r(x, y_i))."""
    return cross_entropy(scores, best)


def choice_credits(scores: Tensor, best: Tensor) -> Tensor:
    """1 where the winner leads. Tied leaders share the credit, so its place in the list earns nothing."""
    leaders = scores == scores.amax(1, keepdim=True)
    return leaders.gather(1, best[:, None])[:, 0] / leaders.sum(1)


def choice_accuracy(scores: Tensor, best: Tensor) -> float:
    return float(choice_credits(scores, best).mean())
