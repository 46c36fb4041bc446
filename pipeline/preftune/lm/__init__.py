"""Language models: loading, sampling, log-probabilities, reward models and PPO on text.

Shapes: P prompts, K replies a prompt, T reply tokens, N = P·K replies, D hidden size, V vocabulary.
"""
