import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# The suite's time goes into tracing and compiling thousands of tiny programs.
os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.getenv('XLA_FLAGS', '')}"
gc.set_threshold(200_000)

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")  # accelerators default to less

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[jnp.float16, jnp.bfloat16], ids=["float16", "bfloat16"])
def half(request):
    return request.param


@pytest.fixture(scope="module")
def quick_compile():
    """Skips the optimisation of machine code, in tests that do not count ulp."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of compiled programs would exhaust a process's memory mappings."""
    yield
    jax.clear_caches()
