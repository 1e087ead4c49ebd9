"""HOG detectors: pyramid, filters, parts and suppression."""
