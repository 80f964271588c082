"""The parts of `linear` and `internal`, which learn from the scene's own clear pixels."""
