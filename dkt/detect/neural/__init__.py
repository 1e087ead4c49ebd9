"""The neural detector: one small anchor-free network for all classes. Only training needs torch."""
