"""Factorisations that are safe to use under `vmap`.

On a CPU, jaxlib splits a large batched LAPACK call over its thread pool and blocks one of the
pool's own threads to wait. As many such calls at once as there are cores never return: two ridge
fits mapped over seeds hang a two-core machine. These run the batch one matrix at a time instead.
They have no reverse-mode derivative.
"""

import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

svd = sequential_vmap(lambda matrix: jnp.linalg.svd(matrix, full_matrices=False))
eigh = sequential_vmap(lambda matrix: jnp.linalg.eigh(matrix))
solve = sequential_vmap(jnp.linalg.solve)
slogdet = sequential_vmap(lambda matrix: tuple(jnp.linalg.slogdet(matrix)))
