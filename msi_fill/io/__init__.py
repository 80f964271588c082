"""Opening sources as scenes, and writing results."""
