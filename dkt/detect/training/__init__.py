"""Training HOG detectors: latent positives, mining and the solver."""
