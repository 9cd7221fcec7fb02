"""What a refusal must look like."""

import re
import traceback

import pytest

from support import memory


def assert_refused(gemm, error, fragments, overrides):
    with pytest.raises(error) as caught:
        gemm.run(**overrides)
    message = str(caught.value)
    assert type(caught.value) is error
    assert message.startswith(f"{gemm.name}: ")
    assert "\n" not in message
    for fragment in fragments:
        assert re.search(rf"(?<!\w){re.escape(fragment)}(?!\w)", message), message
    assert not [frame for frame in traceback.extract_tb(caught.tb) if frame.filename.endswith((".cpp", ".h"))]
    assert memory.is_poisoned(gemm.d)
    gemm.arena.check()
    gemm.verify()
