"""The processes of a run and their hardware: one process, or as many as torchrun starts."""

import contextlib
import datetime
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from convserve.cpus import cpu_budget
from convserve.errors import DeviceError
from convserve_training.config import Precision, TorchDevice

T = TypeVar("T")

# The others wait while the main process decodes, which may take hours. torchrun ends them all if one dies.
PATIENCE = datetime.timedelta(days=1)


@dataclass
class Distributed:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among those on this machine

    @classmethod
    @contextlib.contextmanager
    def join(cls, device: TorchDevice) -> Iterator[Self]:
        """Only the main process's notes are shown."""
        rank, size, local_rank, local_size = _torchrun_ranks()
        gpus = torch.cuda.device_count() if device in ("auto", "cuda") and torch.cuda.is_available() else 0
        if device == "cuda" and not gpus:
            raise DeviceError("device cuda was asked for, but PyTorch finds no usable GPU; use --device cpu")
        mps = device in ("auto", "mps") and size == 1 and torch.backends.mps.is_available()
        if device == "mps" and not mps:
            raise DeviceError("device mps needs one process on a Mac with Apple silicon; use --device cpu")
        if 0 < gpus < local_size:
            raise DeviceError(f"torchrun started {local_size} processes for {gpus} GPUs; start one for each GPU")
        where = torch.device("cuda", local_rank) if gpus else torch.device("mps" if mps else "cpu")
        distributed = cls(where, rank, size, local_rank)
        torch.set_num_threads(max(1, cpu_budget() // local_size))
        if gpus:
            torch.cuda.set_device(distributed.device)
            torch.backends.cudnn.deterministic = True  # so that a seed repeats a run
        with contextlib.ExitStack() as stack:
            if size > 1:
                dist.init_process_group("nccl" if gpus else "gloo", timeout=PATIENCE)
                stack.callback(dist.destroy_process_group)
            if not distributed.is_main:
                stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            yield distributed

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def number_type(self, precision: Precision) -> torch.dtype:
        """`auto` takes 16 bits only where the hardware has them; emulated, they are far slower than 32."""
        if precision != "auto":
            return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        if self.device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        has_bf16 = self.device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
        return torch.bfloat16 if has_bf16 else torch.float32

    def autocast(self, precision: Precision) -> torch.autocast:
        dtype = self.number_type(precision)
        return torch.autocast(self.device.type, None if dtype == torch.float32 else dtype, dtype != torch.float32)

    def synchronised(self, network: nn.Module) -> nn.Module:
        """`network`, with its gradients averaged over the processes."""
        return DistributedDataParallel(network) if self.size > 1 else network

    def share_buffers(self, network: nn.Module) -> None:
        """Give all the main process's batch statistics, which are the ones that are saved."""
        for buffer in network.buffers() if self.size > 1 else ():
            dist.broadcast(buffer, 0)

    def broadcast(self, value: T) -> T:
        """The main process's `value`."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Everyone's `value`, in the order of their ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """The main process first, then one process on each other machine, then the rest, who find the files made."""
        turn = 0 if self.is_main else 1 if self.local_rank == 0 else 2
        for _ in range(turn):
            self.gather(None)  # returns once all have called it
        yield
        for _ in range(2 - turn):
            self.gather(None)  # returns once all have called it


def _torchrun_ranks() -> list[int]:
    """Rank and size, then the same on this machine. Schedulers set some of these names for other reasons."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return [int(os.environ[name]) for name in names] if all(name in os.environ for name in names) else [0, 1, 0, 1]
