"""Ways to fill a patch. They see arrays only."""
