"""What a refusal must look like."""

import re
import traceback

import pytest

from support import memory


def assert_call_refused(name, error, fragments, work):
    """`work()` raises just `error`, in one line that starts with the call's name and has each fragment."""
    with pytest.raises(error) as caught:
        work()
    message = str(caught.value)
    assert type(caught.value) is error
    assert message.startswith(f"{name}: ")
    assert "\n" not in message
    for fragment in fragments:
        assert re.search(rf"(?<!\w){re.escape(fragment)}(?!\w)", message), message
    assert not [frame for frame in traceback.extract_tb(caught.tb) if frame.filename.endswith((".cpp", ".h"))]


def assert_refused(gemm, error, fragments, overrides):
    assert_call_refused(gemm.name, error, fragments, lambda: gemm.run(**overrides))
    assert memory.is_poisoned(gemm.d)
    gemm.arena.check()
    gemm.verify()
