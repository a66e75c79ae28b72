"""Handwritten digits with scikit-learn, which declares what cannot be inferred."""
