"""The methods of the two papers. The modules that hold their settings import without torch."""
