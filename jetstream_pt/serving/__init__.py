"""The gRPC and HTTP front ends. Importing this package, its settings or its stubs does not import JAX."""
