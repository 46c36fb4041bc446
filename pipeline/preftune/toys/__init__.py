"""Small control tasks that train through the same update loop as the language model."""
