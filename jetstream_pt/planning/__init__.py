"""What a model needs of a TPU slice, worked out without one. Importing this package does not import JAX."""
