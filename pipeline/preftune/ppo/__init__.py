"""PPO on tensors. Nothing here knows of language models or environments.

Per-step tensors share one shape, with time last. A `mask` is True at real steps, and whatever
stands at the other steps, NaN included, changes no result.
"""
