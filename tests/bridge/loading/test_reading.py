"""Arrays are filled from a file alike on one thread and on several."""

import numpy as np
import pytest

from jaxops._core.settings import thread_limit
from onnx_bridge._loading import reading


@pytest.mark.parametrize("threads", [1, 2])
def test_arrays_are_read_in_pieces_and_a_short_file_is_noticed(threads, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_PIECE", 24)
    numbers = np.arange(100, dtype=np.int32)
    numbers.tofile(tmp_path / "data")
    a, b = np.empty((5, 9), np.int32), np.empty(3, np.int32)
    with (tmp_path / "data").open("rb") as file, thread_limit(threads):
        reading.read_into(file, [(40, a), (388, b), (0, np.empty(0))])
        assert (a.ravel().tolist(), b.tolist()) == (numbers[10:55].tolist(), [97, 98, 99])
        with pytest.raises(EOFError):
            reading.read_into(file, [(40, a), (392, b)])
