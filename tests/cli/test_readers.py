import gzip
import io
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import gnopt
from gnopt.cli.readers import read_array, stored_array
from tests.cli.test_commands import idx

ARRAY = np.random.default_rng(0).integers(256, size=(200, 3, 2), dtype=np.uint8)


def saved(save, array):
    save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


FORMATS = {
    "npy": lambda array: saved(np.save, array),
    "column-major npy": lambda array: saved(np.save, np.asfortranarray(array)),
    "npz": lambda array: saved(np.savez, array),
    "compressed npz": lambda array: saved(np.savez_compressed, array),
    "safetensors": lambda array: safetensors.numpy.save({"a": array}, {"note": ""}),
    "idx": idx,
}


@pytest.mark.parametrize("packing", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", FORMATS)
def test_any_share_of_any_format(kind, packing, tmp_path):
    (path := tmp_path / "file").write_bytes(content := packing(FORMATS[kind](ARRAY)))
    for rows in (slice(None), slice(50, 120), slice(200, 200)):
        np.testing.assert_array_equal(stored_array(path, None, "").read(rows), ARRAY[rows], strict=True)
    flipped = content[:700] + bytes([content[700] ^ 1]) + content[701:]
    for damaged in [content[:-30]] + [flipped] * (packing is not bytes or "npz" in kind):
        path.write_bytes(damaged)
        with pytest.raises(gnopt.FormatError, match="file cannot be read"):
            stored_array(path, None, "").read(slice(10))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_share_takes_the_memory_of_a_share(kind, tmp_path):
    (path := tmp_path / "file").write_bytes(FORMATS[kind](np.zeros((40_000, 1000), np.uint8)))
    tracemalloc.start()
    stored_array(path, None, "").read(slice(20_000, 21_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int64, np.float16, np.float64])
def test_every_dtype_of_safetensors(dtype, tmp_path):
    safetensors.numpy.save_file({"a": ARRAY.astype(dtype), "b": np.ones(3)}, tmp_path / "file")
    np.testing.assert_array_equal(read_array(tmp_path / "file", "a", ""), ARRAY.astype(dtype), strict=True)
