"""Writing results as files, arrays and pictures."""
