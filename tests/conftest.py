import gc
import os
import zlib
from collections import defaultdict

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

#: Without `--full`, one case in so many runs. Primes keep a sample from having just one dtype.
OF_THE_CONTRACT, OF_OTHER_TESTS = 29, 11


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every test, and not a sample")


def _sample(name, cases):
    """Some cases of one test. Each test starts at another one."""
    first, start = cases[0], zlib.crc32(name.encode())
    if first.get_closest_marker("full"):
        return []
    if first.get_closest_marker("never_sampled"):
        return cases
    step = OF_THE_CONTRACT if first.path.parent.name == "contract" else OF_OTHER_TESTS
    of_one_op = {"ops", "frameworks"} & {*first.nodeid.split("/")}  # these may have no case at all
    return cases[start % (step if of_one_op else min(step, len(cases))) :: step]


def pytest_collection_modifyitems(config, items):
    """Samples a run of the whole suite. Tests that are asked for by a path or by `-k` all run."""
    if config.getoption("--full") or config.option.keyword or config.option.file_or_dir:
        return
    tests = defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    kept = {item for name, cases in tests.items() for item in _sample(name, cases)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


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
        patch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
        yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of compiled programs would exhaust a process's memory mappings."""
    yield
    jax.clear_caches()
