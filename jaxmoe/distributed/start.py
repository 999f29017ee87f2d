"""Joining several processes into one JAX program."""

import atexit
import os
import re
import sys
import warnings
from collections.abc import Sequence

import jax

from jaxmoe.distributed.launchers import Launch, detect
from jaxmoe.errors import UsageError, check_count
from jaxmoe.workarounds.flags import allow_ragged_all_to_all_between_hosts


def start_distributed(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    local_device_ids: Sequence[int] | None = None,
    timeout: int = 300,
    heartbeat: int = 20,
) -> str | None:
    """Join the job's other processes, if it has any. Call it before any JAX computation.

    What is not given comes from the variables of torchrun, Open MPI or Slurm. A process that is
    alone opens no port and probes nothing.

    Args:
        coordinator: `host:port`, where process 0 listens.
        num_processes: How many processes the job has.
        process_id: This one's number, from 0.
        local_device_ids: This process's GPUs. By default all that it can see, or one where a
            launcher put several processes on its host.
        timeout: Seconds to wait for all processes to start.
        heartbeat: Seconds of silence after which a process counts as dead, and the rest abort.

    Returns:
        The launcher's name, or "flags"; None for a process that is alone.
    """
    check_count("The timeout", timeout)
    check_count("The heartbeat", heartbeat)
    given = (coordinator, num_processes, process_id)
    launch = detect(os.environ) if None in given and num_processes != 1 else None
    if launch is None and given == (None, None, None):
        return None
    launch = launch or Launch("flags")
    if coordinator is None:
        coordinator = os.environ.get("JAX_COORDINATOR_ADDRESS") or launch.coordinator
    num_processes = launch.num_processes if num_processes is None else num_processes
    process_id = launch.process_id if process_id is None else process_id
    if num_processes == 1 and not process_id:
        return None
    host = _check(coordinator, num_processes, process_id)

    if local_device_ids is None:
        local_device_ids = _own_gpus(launch)
    allow_ragged_all_to_all_between_hosts()
    loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    # This service would swallow SIGTERM, on which a run must save or at least end.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids,
            cluster_detection_method="deactivate",
            initialization_timeout=timeout,
            heartbeat_timeout_seconds=heartbeat,
            coordinator_bind_address=coordinator if loopback else None,
        )
    except RuntimeError as error:
        raise UsageError(
            f"Process {process_id} of {num_processes} could not join at {coordinator}: {error}"
        ) from error
    atexit.register(_leave_after_an_error)
    return launch.launcher


def _own_gpus(launch: Launch) -> list[int] | None:
    """Which of the visible GPUs this process takes. None is all, or `JAX_LOCAL_DEVICE_IDS`."""
    if launch.local_rank is None or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = len(visible.split(","))
        if count == 1 or count < launch.local_size:  # too few to share, so they are its own
            return None
        if count > launch.local_size:
            # The list may be this process's own or the whole host's, and nothing says which.
            warnings.warn(
                f"This process takes 1 of the {count} GPUs in CUDA_VISIBLE_DEVICES={visible}, and "
                f"its host has {launch.local_size} processes, so some GPUs stay idle. Give each "
                "process its places in that list, as in JAX_LOCAL_DEVICE_IDS=0,1, or start one "
                "process for each host or each GPU.",
                stacklevel=3,
            )
    return [launch.local_rank]


def _check(coordinator: str | None, num_processes: int | None, process_id: int | None) -> str:
    """Refuse an incomplete or impossible job, and return the coordinator's host."""
    if coordinator is None or num_processes is None or process_id is None:
        raise UsageError(
            "A run across processes needs --coordinator HOST:PORT, --num-processes and "
            f"--process-id, but has coordinator={coordinator}, num_processes={num_processes} "
            f"and process_id={process_id}."
        )
    check_count("The number of processes", num_processes)
    check_count("The process id", process_id, 0)
    if process_id >= num_processes:
        raise UsageError(
            f"There is no process {process_id} among {num_processes}. "
            f"Use ids from 0 to {num_processes - 1}."
        )
    match = re.fullmatch(r"([^\s:/]+|\[\S+\]):([0-9]{1,5})", coordinator)
    if not (match and 0 < int(match[2]) < 2**16):
        raise UsageError(
            f"The coordinator must be HOST:PORT, such as node01:29500, not {coordinator!r}."
        )
    return match[1]


def _leave_after_an_error() -> None:
    """After an uncaught exception, skip JAX's wait for the others, which are waiting for us."""
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
