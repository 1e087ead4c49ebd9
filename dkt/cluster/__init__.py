"""Where work runs: connecting to Dask, the stage runner, plans, progress and the dashboard page."""
