"""Code that runs in NumPy on the host, and in JAX under a transformation."""
