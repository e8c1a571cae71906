"""The rig is as strict as a device. A fault that it lets pass would pass every other test too."""

import pytest
import torch
import torch_npu
from support.processes import script, write
from torch.testing import assert_close


def test_the_library_is_the_vendors():
    with open("/proc/self/maps") as mapped:
        assert "libtorch_npu.so" in mapped.read()


@pytest.mark.parametrize("other", ["npu:1", "cpu"])
def test_tensors_on_two_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2, device="npu:0") + torch.ones(2, device=other)


def test_results_are_contiguous():
    assert (torch.ones(2, 3, device="npu").t() * 2).stride() == (2, 1)


def test_memory_runs_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.npu.mem_get_info()[1] + 1, dtype=torch.uint8, device="npu")


def test_an_operator_that_the_vendor_lacks_has_no_kernel():
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::special_zeta", "PrivateUse1")


def test_an_operators_limits_hold():
    x = torch.ones(1, 1, 1, 896, device="npu")
    with pytest.raises(RuntimeError, match="below 896"):
        torch_npu.npu_rotary_mul(x, x, x)


@pytest.mark.parametrize(
    ("limit", "layout", "rows", "size", "width"),
    [
        ("no more blocks in a call", "BSH", 3, 64, 1),
        ("no more blocks in a call", "TND", 3, 64, 1),
        ("at most 262144", "BSH", 1, 64, 2049),
        ("at most 262144", "TND", 1, 64, 2049),
        ("64, 128 or 192", "TND", 1, 96, 1),
    ],
)
def test_attentions_limits_hold(limit, layout, rows, size, width):
    query, cache = (torch.ones(*shape, size).half().npu() for shape in ((rows, 1), (2, 128)))
    with pytest.raises(RuntimeError, match=limit):
        torch_npu.npu_fused_infer_attention_score(
            *(query, cache, cache),
            actual_seq_lengths=list(range(1, rows + 1)),
            actual_seq_lengths_kv=[1] * rows,
            block_table=torch.zeros(rows, width, dtype=torch.int32).npu(),
            block_size=128,
            input_layout=layout,
        )


def test_a_capture_computes_nothing_and_a_replay_reads_the_same_memory():
    x = torch.zeros(2, device="npu")
    with torch.npu.graph(graph := torch.npu.NPUGraph(), stream=torch.npu.Stream()):
        y = x.add_(1) * 2
    assert x.tolist() == [0, 0]
    x.fill_(3)
    graph.replay()
    assert_close(y.cpu(), torch.full([2], 8.0))


def test_ge_prints_leaves_files_and_keeps_to_its_stream(tmp_path):
    program = """
        import torch, torchair
        x = torch.ones(2, device="npu")
        double = torch.compile(lambda x: x * 2, backend=torchair.get_npu_backend(), dynamic=False)
        double(x)
        with torch.npu.stream(torch.npu.Stream()):
            try:
                double(x)
            except RuntimeError as error:
                print(error, flush=True)
        import ctypes; ctypes.CDLL(None).fflush(None)
    """
    done = script(write(tmp_path / "program.py", program), cwd=tmp_path).ok()
    assert "different stream" in done.out
    assert done.out.startswith(".") or done.out.endswith("\n.")
    assert (tmp_path / "kernel_meta").is_dir()
