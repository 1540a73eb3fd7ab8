"""Times gradient synchronisation over Gloo, on two processes of one thread each.

Usage: ddp.py STORE_FILE SHAPES_AS_JSON REPEATS

It prints two best times in seconds. The first is what DDP adds to a backward pass that only hands
over ready-made gradients. They are views of the buckets, so DDP copies nothing. The second is
all-reduces of as many bytes in 25 MiB pieces, all started at once, with no averaging.
"""

import json
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# DDP rebuilds its buckets in the second step.
WARM_UPS = 2


class Model(torch.nn.Module):
    """Its outputs are its parameters, so the backward pass is given their gradients."""

    def __init__(self, shapes: list[list[int]]) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, _: None) -> list[torch.Tensor]:
        return [weight.view_as(weight) for weight in self.weights]


def best(step: Callable[[], None], repeats: int) -> float:
    times = []
    for _ in range(WARM_UPS + repeats):
        dist.barrier()
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def run(rank: int, store: str, shapes: list[list[int]], repeats: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    model = DistributedDataParallel(Model(shapes), gradient_as_bucket_view=True, init_sync=False)
    gradients = [torch.full(shape, 1.0 + rank) for shape in shapes]

    def backward() -> None:
        torch.autograd.backward(model(None), gradients)

    synchronised = best(backward, repeats)
    mean = torch.tensor(1.5 * (WARM_UPS + repeats))
    assert all(torch.allclose(weight.grad, mean) for weight in model.parameters())
    with model.no_sync():
        alone = best(backward, repeats)

    pieces = torch.zeros(sum(gradient.numel() for gradient in gradients)).split(25 << 18)

    def reduce() -> None:
        for work in [dist.all_reduce(piece, async_op=True) for piece in pieces]:
            work.wait()

    bare = best(reduce, repeats)
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps([synchronised - alone, bare]), flush=True)


if __name__ == "__main__":
    arguments = (sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]))
    torch.multiprocessing.start_processes(run, arguments, nprocs=2, start_method="fork")
