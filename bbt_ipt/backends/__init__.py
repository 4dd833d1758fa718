"""Where forward passes run: in this process, behind HTTP, or on a Dask cluster."""
