"""Thousands of linear SVMs at once by MeanSGD: the kernel, the wavefront and the search."""
