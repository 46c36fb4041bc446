"""The labeling app. It knows `preftune.labels` only: the rest of a run reaches it through a `Project`."""
