"""A rank on PyTorch's Gloo. It is run and reports as rank.h says, and has only the f32 all-reduce."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def batch(data: torch.Tensor, calls: int) -> float:
    """The microseconds per call. Gloo reduces only in place, and is not charged for a copy."""
    dist.barrier()
    begun = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(data)
    return (time.perf_counter() - begun) * 1e6 / calls


def main(folder: Path, cases: list[str]) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    lines = ["0"]
    for case in cases:
        size, batches, calls = map(int, case.split(",")[2:])
        base = (torch.arange(size // 4, dtype=torch.int32) % 251).float()
        data = base + rank
        dist.all_reduce(data)
        if not torch.equal(data, base * ranks + sum(range(ranks))):
            sys.exit(f"rank {rank}: wrong data: {case}")
        batch(data, calls)
        lines.append(" ".join(str(batch(data, calls)) for _ in range(batches)))
    (folder / f"rank.{rank}").write_text("\n".join([*lines, "0"]))
    dist.barrier()
    dist.destroy_process_group()


main(Path(sys.argv[1]), sys.argv[2:])
