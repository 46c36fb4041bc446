"""Training a language model: PPO on text, its guard, the warm start, and the export."""
