"""Questions, picks and the people or models who make them. Nothing here imports torch."""
