"""A launcher with one process per rank, which reports the rank that fails, dies or hangs."""

import contextlib
import faulthandler
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

TIMEOUT = 300.0
_GRACE = 3.0
# Importing these takes ten seconds, so CPU ranks fork from one server that has done it.
_PRELOAD = ["parity.reference.train", "parity.reference.blocks"]


class RankError(RuntimeError):
    """A rank failed, died or hung. All ranks have been ended."""


@dataclass(frozen=True)
class Rank:
    """The first argument of a launched function."""

    index: int
    world: int
    device: str


def launch(
    function: str, world: int, *args: Any, gpu: bool = False, timeout: float = TIMEOUT
) -> list[Any]:
    """Call `"module:function"` as `function(rank, *args)` on `world` ranks; return their results.

    The default process group is ready: NCCL with rank i on GPU i, or gloo over loopback. Each
    rank has one thread and TF32 off. Return NumPy arrays and plain values, not tensors.
    """
    # CUDA does not survive a fork.
    context: Any = multiprocessing.get_context("spawn" if gpu else "forkserver")
    context.set_forkserver_preload(_PRELOAD)
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        try:
            for index in range(world):
                ours, theirs = context.Pipe()
                rank = Rank(index, world, f"cuda:{index}" if gpu else "cpu")
                job = (theirs, rank, Path(folder) / "store", timeout, function, args)
                process = context.Process(target=_serve, args=job, daemon=True)
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            return _collect(processes, pipes, timeout)
        finally:
            for process in processes:
                process.kill()
            for process, pipe in zip(processes, pipes, strict=True):
                process.join()
                pipe.close()


def _collect(processes: list[BaseProcess], pipes: list[Connection], timeout: float) -> list[Any]:
    world = len(pipes)
    results: dict[int, Any] = {}
    failure = None
    deadline = time.monotonic() + timeout
    while waiting := [pipe for index, pipe in enumerate(pipes) if index not in results]:
        ready = wait(waiting, max(deadline - time.monotonic(), 0))
        if not ready:
            break
        for index in (index for index, pipe in enumerate(pipes) if pipe in ready):
            try:
                kind, results[index] = pipes[index].recv()
            except (EOFError, OSError):
                cause = _cause_of_death(processes[index])
                raise RankError(f"Rank {index} of {world} died ({cause}).") from None
            if kind == "error" and failure is None:
                failure = f"Rank {index} of {world} failed:\n{results[index]}"
                # This may only be a broken connection to a dead peer, so wait for the real cause.
                deadline = time.monotonic() + 1.0
    if failure:
        raise RankError(failure)
    if waiting:
        unfinished = {index: pipe for index, pipe in enumerate(pipes) if index not in results}
        raise RankError(f"No result after {timeout:g} s. {_find_hung(unfinished, world)}")
    return [results[index] for index in range(world)]


def _cause_of_death(process: BaseProcess) -> str:
    process.join(_GRACE)
    code = process.exitcode
    return signal.Signals(-code).name if code and code < 0 else f"exit code {code}"


def _find_hung(pipes: dict[int, Connection], world: int) -> str:
    """Name the ranks that are not waiting for a peer, or all of them if each is waiting."""
    places = {}
    for index, pipe in pipes.items():
        places[index] = "and does not answer"
        with contextlib.suppress(EOFError, OSError):
            pipe.send("where")
            if pipe.poll(_GRACE):
                kind, place = pipe.recv()
                places[index] = place if kind == "place" else "until just now"
    waits = ("torch/distributed", "torch/autograd")
    hung = [index for index, place in places.items() if not any(w in place for w in waits)]
    return " ".join(f"Rank {index} of {world} hung {places[index]}." for index in hung or places)


def _serve(
    pipe: Connection, rank: Rank, store: Path, timeout: float, function: str, args: tuple[Any, ...]
) -> None:
    faulthandler.enable()  # so that a crash in PyTorch says where it happened
    sending = threading.Lock()
    watcher = threading.Thread(target=_report_location, args=(pipe, sending), daemon=True)
    watcher.start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    try:
        _join_group(rank, store, timeout)
        message = "result", pkgutil.resolve_name(function)(rank, *args)
    except Exception:
        message = "error", traceback.format_exc(limit=-6)
    with sending:
        pipe.send(message)
    # Exiting now would break the connections of peers that are still running.
    watcher.join()


def _report_location(pipe: Connection, sending: threading.Lock) -> None:
    """Tell the parent where the main thread is, and exit when the parent is gone."""
    with contextlib.suppress(EOFError, OSError):
        while pipe.recv():
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            code = frame.f_code
            with sending:
                pipe.send(("place", f"in {code.co_name} ({code.co_filename}:{frame.f_lineno})"))
    os._exit(1)


def _join_group(rank: Rank, store: Path, timeout: float) -> None:
    import torch
    import torch.distributed as dist

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    # TRL imports these clients if they are installed, and both report usage by default.
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    if rank.device != "cpu":
        torch.cuda.set_device(rank.device)
    dist.init_process_group(
        "gloo" if rank.device == "cpu" else "nccl",
        store=dist.FileStore(str(store), rank.world),
        rank=rank.index,
        world_size=rank.world,
        # Longer than the parent's timeout, so that waiting ranks are not mistaken for failed ones.
        timeout=timedelta(seconds=2 * timeout + 60),
    )
