"""One file a stage. Each stage is a function of a `Run`, and does nothing if its outputs are current."""
