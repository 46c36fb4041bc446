"""Scorers of replies: the reward model, its training and validation, and classifiers."""
