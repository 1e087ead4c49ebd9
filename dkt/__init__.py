"""dkt: visual recognisers from scarce labels, on CPUs, with Dask."""

__version__ = "0.1.0"
