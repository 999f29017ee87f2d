"""What torchrun, Open MPI and Slurm tell a process through its environment.

JAX's own detection knows neither torchrun nor Open MPI 5, and may query a cloud's metadata
server. This reads variables and nothing else.
"""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from jaxmoe.errors import UsageError

Environment = Mapping[str, str]

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Launch:
    """One process's place in a job.

    `local_rank` is None unless it shares its host's GPUs with others, `local_size` in all.
    """

    launcher: str
    num_processes: int | None = None
    process_id: int | None = None
    coordinator: str | None = None
    local_rank: int | None = None
    local_size: int = 1


def detect(env: Environment) -> Launch | None:
    """The innermost launcher that started this process: the others often run under Slurm."""
    if "WORLD_SIZE" in env and "RANK" in env:
        return _torchrun(env)
    if "OMPI_COMM_WORLD_SIZE" in env:
        return _open_mpi(env)
    # Only srun sets this. A batch script's own shell is one process, whatever SLURM_NTASKS says.
    if "SLURM_STEP_NODELIST" in env:
        return _slurm(env)
    return None


def first_host(nodes: str) -> str:
    """The first host of a Slurm node list, such as `gpu-07` of `gpu-[07-09,12],login1`."""
    return re.sub(r"\[([^],-]+)[^]]*\]", r"\1", nodes).partition(",")[0]


def _torchrun(env: Environment) -> Launch:
    coordinator = None
    if "MASTER_ADDR" in env and "MASTER_PORT" in env:
        # torchrun's own store listens on MASTER_PORT, so we take the next one.
        taken = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        coordinator = _address(env["MASTER_ADDR"], _number(env, "MASTER_PORT") + taken)
    local_size = _number(env, "LOCAL_WORLD_SIZE", 1)
    local_rank = _number(env, "LOCAL_RANK") if local_size > 1 else None
    size, rank = _number(env, "WORLD_SIZE"), _number(env, "RANK")
    return Launch("torchrun", size, rank, coordinator, local_rank, local_size)


def _open_mpi(env: Environment) -> Launch:
    size, rank = _number(env, "OMPI_COMM_WORLD_SIZE"), _number(env, "OMPI_COMM_WORLD_RANK")
    local_size = _number(env, "OMPI_COMM_WORLD_LOCAL_SIZE", 1)
    uri = env.get("OMPI_MCA_orte_hnp_uri", "")  # where mpirun runs; gone in Open MPI 5
    host = None
    if local_size == size:
        host = _LOOPBACK
    elif "SLURM_JOB_NODELIST" in env:
        host = first_host(env["SLURM_JOB_NODELIST"])
    elif match := re.search(r"tcp://([^,:]+)|tcp6://\[([^],]+)", uri):
        host = match[1] or match[2]
    coordinator = _address(host, _job_port(env.get("PMIX_NAMESPACE", uri))) if host else None
    local_rank = _number(env, "OMPI_COMM_WORLD_LOCAL_RANK") if local_size > 1 else None
    return Launch("Open MPI", size, rank, coordinator, local_rank, local_size)


def _slurm(env: Environment) -> Launch:
    size = _number(env, "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS")
    host = first_host(env["SLURM_STEP_NODELIST"])
    port = _job_port(f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}")
    nodes = max(_number(env, "SLURM_STEP_NUM_NODES", 1), 1)
    # With --gpus-per-task, Slurm shows each task only its own GPUs, unless told to bind none.
    binding = env.get("SLURM_GPU_BIND", "") + env.get("SLURM_TRES_BIND", "")
    shared = size > nodes and ("SLURM_GPUS_PER_TASK" not in env or "none" in binding)
    local_rank = _number(env, "SLURM_LOCALID", 0) if shared else None
    rank = _number(env, "SLURM_PROCID")
    return Launch("Slurm", size, rank, _address(host, port), local_rank, size // nodes)


def _job_port(job: str) -> int:
    """A port that a job's processes agree on, above those that Linux hands out by itself."""
    return 61440 + zlib.crc32(job.encode()) % 4096


def _address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def _number(env: Environment, name: str, default: int | None = None) -> int:
    if name not in env and default is not None:
        return default
    try:
        return int(env[name])
    except (KeyError, ValueError):
        raise UsageError(
            f"The launcher's variable {name} should be a whole number, not {env.get(name)!r}. "
            "Correct it, or give the coordinator, number of processes and process id yourself."
        ) from None
