"""The `preftune` command. Heavy modules are imported lazily, so that help and status start at once."""
