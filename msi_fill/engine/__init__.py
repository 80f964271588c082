"""The one pipeline behind every door. Start at `pipeline.plan`."""
