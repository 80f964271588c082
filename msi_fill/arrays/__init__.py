"""The Python doors: NumPy, Dask and xarray objects in, and the same kind out."""
