"""All that is particular to a GPU: CUDA graphs, and switching off its lower precision."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_WARM_UP_STEPS = 3
_WORTH_A_GRAPH = 12
_lock = threading.Lock()


def repeat(step: Callable[[], None], times: int, device: torch.device) -> None:
    """Call `step`, which must keep all of its state in tensors on `device`, `times` times."""
    if device.type != "cuda" or times < _WORTH_A_GRAPH:
        for _ in range(times):
            step()
        return
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_STEPS):
                step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # Capturing runs nothing.
        with torch.cuda.graph(graph, stream=side):
            step()
        for _ in range(times - _WARM_UP_STEPS):
            graph.replay()
        torch.cuda.synchronize()


@contextmanager
def exclusive_fp32() -> Iterator[None]:
    """Switch off TF32, which keeps ten bits of a number and would set a GPU's weights apart from a CPU's.

    The switches hold for the whole process, and a capture allows no other work, so threads take turns.
    """
    with _lock, torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)
