"""The global JAX settings that a program may make, and a library may not."""

import os

import jax
import platformdirs


def configure() -> None:
    """Keeps compiled programs between runs, and asks accelerators not to round."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("cfjax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if "JAX_DEFAULT_MATMUL_PRECISION" not in os.environ:
        jax.config.update("jax_default_matmul_precision", "highest")
