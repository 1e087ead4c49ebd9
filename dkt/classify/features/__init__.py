"""From images to features: SIFT, codebooks, Fisher vectors and LLC."""
