"""Kernels under Numba's settings, and where its cache cannot be written or trusted."""

import errno
import importlib.util

import numba
import pytest
from llvmlite import binding
from numba.core import caching

from gnopt.kernels import simd_parts
from tests.launch import python

CONVOLUTION = """
import numpy as np, scipy.signal
from gnopt import kernels
rng = np.random.default_rng(0)
x, w = rng.standard_normal((2, 3, 20, 21)), rng.standard_normal((4, 3, 3, 3))
wanted = [[scipy.signal.correlate(image, kernel, "valid")[0] for kernel in w] for image in x]
np.testing.assert_allclose(kernels.conv2d(x, w), wanted, atol=1e-12)
"""


def fresh_kernel(folder):
    """A kernel as a new process would find it."""
    source = folder / "doubling.py"
    if not source.exists():
        source.write_text("from gnopt.kernels.compiling import kernel\n@kernel()\ndef f(x): return 2 * x\n")
    spec = importlib.util.spec_from_file_location("tests", source)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.f


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "__pycache__").mkdir(0o755)
    return tmp_path / "__pycache__"


def test_import_and_kernels_work_where_no_cache_can_be_written():
    read_only = """
from numba.core import caching
def refuse(_):
    raise OSError(30, "Read-only file system")
caching._CacheLocator.ensure_cache_path = refuse
from gnopt import kernels
import numpy as np
assert kernels.max_pool(np.arange(4.0).reshape(1, 1, 2, 2), 2).item() == 3
"""
    python("-c", read_only)


def test_the_cache_is_used_but_never_gives_the_code_of_another_entry(tmp_path, cache):
    first = fresh_kernel(tmp_path)
    assert (first(2), first(1.25)) == (4, 2.5)
    second = fresh_kernel(tmp_path)
    assert second(2) == 4
    assert second.stats.cache_hits

    # Ranks that save at the same moment can choose one name for different entries.
    for_integers, for_floats = sorted(cache.glob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert fresh_kernel(tmp_path)(1.25) == 2.5


def test_a_folder_that_anyone_can_write_is_not_used(tmp_path, cache):
    cache.chmod(0o777)
    assert fresh_kernel(tmp_path)(2) == 4
    assert not list(cache.glob("*.nb?"))


def test_a_full_quota_does_not_stop_a_kernel(tmp_path, cache, monkeypatch):
    def full(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(caching.IndexDataCacheFile, "save", full)
    assert fresh_kernel(tmp_path)(2) == 4


@pytest.mark.parametrize(
    ("features", "enable_avx", "width"),
    [("", 1, 16), ("+avx,-avx512f", 1, 32), ("+avx,+avx512f", 1, 64), (None, 0, 16)],
)
def test_the_vector_width_follows_from_the_key_of_the_cache(monkeypatch, features, enable_avx, width):
    monkeypatch.setattr(numba.config, "CPU_FEATURES", features)
    monkeypatch.setattr(numba.config, "ENABLE_AVX", enable_avx)
    assert simd_parts._vector_bytes() == width


def test_generic_kernels_from_one_processor_are_right_on_another(tmp_path):
    if not binding.get_host_cpu_features().get("avx"):
        pytest.skip("needs a processor with wider vectors than the generic one")
    older = "from llvmlite import binding\nbinding.get_host_cpu_features = binding.targets.FeatureMap\n"
    for processor in (older, ""):
        python("-c", processor + CONVOLUTION, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
    assert list(tmp_path.rglob("direct_convolution*.nbc"))
