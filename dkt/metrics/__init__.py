"""Top-n and hierarchical errors, and average precision."""
