"""The file doors: one scene or a batch, from paths to GeoTIFFs."""
