"""The offline demo and its small data."""
