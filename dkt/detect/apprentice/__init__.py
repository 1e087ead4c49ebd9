"""Mentors, parsing of pools, thresholds and the method's conditions."""
