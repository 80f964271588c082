"""How wrong a fill may be."""
