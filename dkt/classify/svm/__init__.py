"""Many linear SVMs at once: the MeanSGD kernel, the wavefront and the search."""
