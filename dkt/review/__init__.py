"""The pages on which people label photos and frames, their server, and the files that they keep."""
