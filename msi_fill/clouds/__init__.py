"""Deciding which pixels are gaps, and why."""
