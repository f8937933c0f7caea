"""Names the processor, and measures how fast it can multiply matrices."""

import os
import platform
import re
import time
from pathlib import Path

import numpy as np

_PRODUCTS = 10


def describe_processor() -> str:
    """Returns the cores, their name and their widest vectors, such as "2 cores of AMD EPYC, AVX2"."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    vectors = ", AVX-512" if " avx512f" in text else ", AVX2" if " avx2" in text else ""
    return f"{os.cpu_count()} cores of {name[1] if name else platform.processor()}{vectors}"


def peak_operations_per_second(size: int = 3072) -> float:
    """Returns the rate of the fastest of some large float32 products, by NumPy's BLAS and by XLA."""
    import jax

    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    seconds = []
    for operand in (matrix, jax.device_put(matrix)):
        for _ in range(_PRODUCTS):
            began = time.perf_counter()
            jax.block_until_ready(operand @ operand)
            seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)
