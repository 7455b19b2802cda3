import pytest

from statecache import kernels
from statecache.kernels import plain

SETS = kernels.compiled.instruction_sets() if kernels.instruction_set() else []


@pytest.fixture(params=["numpy", *SETS])
def under_test(request):
    if request.param == "numpy":
        yield plain
        return
    before = kernels.instruction_set()
    kernels.compiled.use_instruction_set(request.param)
    assert kernels.instruction_set() == request.param
    yield kernels
    kernels.compiled.use_instruction_set(before)
