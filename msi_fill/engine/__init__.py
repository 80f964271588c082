"""The one pipeline behind every interface. Start at `pipeline`."""
