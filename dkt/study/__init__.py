"""The two whole studies: their stages in order, then results and the report."""
