"""A synthetic landscape, for the demo and the tests."""

from msi_fill.demo.synthetic import BANDS, Landscape, landscape

__all__ = ["BANDS", "Landscape", "landscape"]
