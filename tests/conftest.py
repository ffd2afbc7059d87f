import gc
import inspect
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# The suite's time goes into tracing and compiling thousands of tiny programs.
os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.getenv('XLA_FLAGS', '')}"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share one GPU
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


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="like --full, with the cases that `by_default` leaves out",
    )


def _runs_by_default(item):
    def accepts(keep):
        given, wanted = getattr(item, "callspec", None), inspect.signature(keep).parameters
        names = [name for name in wanted if given and name in given.params]
        return keep(**{name: given.params[name] for name in names})

    return all(accepts(mark.kwargs["keep"]) for mark in item.iter_markers("by_default"))


def pytest_collection_modifyitems(config, items):
    """A bare run takes the quick tier. A path, `-k` or `-m` selects from the full tier."""
    asked = config.option
    if asked.exhaustive:
        return
    full = asked.full or asked.keyword or asked.markexpr or asked.file_or_dir
    chosen, others = [], []
    for item in items:
        in_tier = full or not item.get_closest_marker("full")
        (chosen if in_tier and _runs_by_default(item) else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = chosen


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def subnormals():
    """Keeps subnormal numbers, as a GPU does."""
    if jax.default_backend() == "gpu":
        yield
        return
    if "jax_cpu_flush_subnormals" not in jax.config.values:
        pytest.skip("this JAX flushes subnormal numbers to zero")
    jax.config.update("jax_cpu_flush_subnormals", False)
    yield
    jax.config.update("jax_cpu_flush_subnormals", True)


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


@pytest.fixture(scope="class")
def plain_forms():
    """Runs the forms that accelerators get, in place of those that are tuned for the CPU."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
        yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of compiled programs would exhaust a process's 65,530 memory mappings."""
    yield
    jax.clear_caches()
