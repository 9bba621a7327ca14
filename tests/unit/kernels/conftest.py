import pytest

from splitserve.kernels.cpu.backend import CpuKernels
from splitserve.kernels.cpu.target import NARROW, WIDE


@pytest.fixture(scope="package")
def both_tilings():
    """LLVM splits vectors that are too wide for the machine, so every tiling runs anywhere."""
    kernels = [CpuKernels(2, tiling=NARROW), CpuKernels(3, tiling=WIDE)]
    yield kernels
    for each in kernels:
        each.close()


@pytest.fixture
def cpu(both_tilings):
    return both_tilings[0]
