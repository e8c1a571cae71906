import pytest
from support import caches
from support.leaks import MARK, leaks
from support.processes import script, write

PROGRAM = """
    import sys, torch, torch_npu, graph_backend

    @torch.library.custom_op("planted::shift", mutates_args=())
    def shift(x: torch.Tensor, by: str) -> torch.Tensor:
        return x + len(by)

    shift.register_fake(lambda x, by: torch.empty_like(x))

    def model(x):
        return shift(x * 2, "Zq7x-literal").relu()

    def inputs(rows):
        return torch.ones(rows, 3, device="npu")

    graphs = graph_backend.capture(model, inputs, [2], compiler=sys.argv[1])
    assert graphs(inputs(2)).tolist() == [[14] * 3] * 2
    """


@pytest.mark.parametrize("compiler", ["torchair", "npugraph_ex"])
def test_the_vendors_code_holds_no_string_and_no_folder_of_the_model(compiler, cache, tmp_path):
    (tmp_path / MARK).mkdir()
    done = script(write(tmp_path / MARK / "program.py", PROGRAM), compiler).ok()
    assert "planted.shift.default at program.py:11 (its string argument" in done.err
    assert not leaks(caches.files(cache) | {"log": done.err})
