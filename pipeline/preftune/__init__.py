"""Sample, label, learn a reward, tune with PPO, evaluate."""
