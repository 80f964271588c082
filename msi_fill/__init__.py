"""Fill gaps in multispectral satellite scenes from other dates of the same place."""

__version__ = "0.1.0"
