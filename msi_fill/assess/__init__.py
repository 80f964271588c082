"""Judging a fill: expected error, the self-check and their pictures."""
