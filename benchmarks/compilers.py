"""XLA's compilers for an H100 and a TPU v5e, on a Linux machine that has neither."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from jaxlib import xla_client

#: Each target's device, and the package of its compiler.
TARGETS = {"h100": ("H100", "jax_plugins"), "v5e": ("TPU v5e", "libtpu")}

_H100 = """gpu_device_info {
  name: "NVIDIA H100 80GB HBM3" core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" }
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def devices(target: str) -> list[Any]:
    """Eight H100s or four TPUs, which can only be compiled for.

    Call this before JAX computes anything.
    """
    if importlib.util.find_spec(TARGETS[target][1]) is None:
        raise SystemExit(
            f'--target {target} needs `pip install ".[{target}]"`, in a new environment'
        )
    jax.config.update("jax_platforms", "cpu")
    if target == "v5e":
        # Without the first of these, libtpu asks a cloud's metadata server about the host.
        os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4")
        os.environ.update(TPU_WORKER_HOSTNAMES="localhost", TPU_LOG_DIR="disabled")
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    plugin = importlib.util.find_spec("jax_plugins.xla_cuda13").submodule_search_locations[0]
    cuda = Path(plugin).parents[1] / "nvidia/cu13"
    os.environ["PATH"] = f"{cuda}/bin:{os.environ['PATH']}"
    flags = f"--xla_gpu_cuda_data_dir={cuda} --xla_gpu_autotune_level=0"
    # On a card the autotuner gives every large product to cuBLAS, which fuses nothing into it.
    flags += " --xla_gpu_enable_triton_gemm=false"
    os.environ["XLA_FLAGS"] = f"{flags} {os.getenv('XLA_FLAGS', '')}"
    jax.devices()  # discovers the plugin
    if not xla_client.pjrt_plugin_initialized("cuda"):
        xla_client.initialize_pjrt_plugin("cuda")
    topology = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x8")
    return topology.devices
