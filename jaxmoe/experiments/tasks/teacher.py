"""A distillation run's teacher: its checks, its place on the devices, and its forward pass.

It runs in a program of its own before each step, and hands the step its last hidden states and its
head. So it is no part of the training state, and may have any architecture.
"""

import dataclasses
import functools
import gc
import math
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import jax
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jaxmoe.distributed.devices import device_memory
from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.architecture import describe
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.config.objectives import DistillConfig
from jaxmoe.experiments.trained.loading import as_run, commit_of, load, load_source, packed_shapes
from jaxmoe.experiments.trained.saved_run import saved_run
from jaxmoe.layers import Fp32Param
from jaxmoe.layers.packed import is_packed, is_scales, shape_of
from jaxmoe.layers.params import LookupTable, stacked_axes
from jaxmoe.layers.state import path_name, variables
from jaxmoe.mesh import MeshShape, divisors, make_mesh
from jaxmoe.models import Source, Transformer
from jaxmoe.models.distillation import teacher_features
from jaxmoe.models.hf.assets import TOKENIZER
from jaxmoe.models.hf.settings import to_config
from jaxmoe.models.inference import InferenceModel, shard_for_inference
from jaxmoe.models.weights import WEIGHT
from jaxmoe.sharding.layout import model_layouts
from jaxmoe.training import Trainer
from jaxmoe.training.batch import (
    PlacedBatch,
    Shared,
    batch_specs,
    microbatches_per_stage,
    place_batch,
    put,
)
from jaxmoe.training.precision import is_float
from jaxmoe.training.state.base import fingerprints
from jaxmoe.utils.dtypes import DTYPES
from jaxmoe.workarounds.programs import wait_on_cpus

# A teacher that would take more of each device than this is sharded, as under ZeRO-3.
_REPLICATED_SHARE = 0.25


class TeacherFiles:
    """The model or run that `[objective]` names, without its weights.

    Attributes:
        step: A run's checkpoint, or None for a model.
        cautions: What the user should know of that checkpoint.
        shapes: The model as `load` holds it, with shapes in place of arrays.
        model: Its architecture.
        pin: The keys of `[objective]` that name this version of it.
    """

    def __init__(self, objective: DistillConfig) -> None:
        if objective.teacher is None:
            raise UsageError(
                "Distillation needs a teacher. Give a model or a run with "
                "--set objective.teacher=MODEL."
            )
        self.name, self._quantize = objective.teacher, objective.teacher_quantize
        step, revision = objective.teacher_step, objective.teacher_revision
        with _naming_the_teacher():
            run = as_run(self.name, step, revision)
            saved = saved_run(run, step, weights=False) if run else None
            self.step = saved.step if saved else None
            self.cautions = [*saved.cautions()] if saved else []
            self._version: dict[str, Any] = {
                "step": self.step,
                "revision": commit_of(self.name, step, revision),
            }
            self.shapes = packed_shapes(self.name, quantize=self._quantize, **self._version)
        self.model = self.shapes.config
        self.pin = {f"objective.teacher_{k}": value for k, value in self._version.items() if value}

    @functools.cached_property
    def source(self) -> Source:
        """Read the tokenizer and config files. For a hub model, this downloads the weights too."""
        # A run's files would warn of what its export lacks.
        with _naming_the_teacher(), warnings.catch_warnings(action="ignore"):
            return load_source(self.name, **self._version)

    def load(self, mesh: Mesh, config: Config) -> Transformer:
        """Read the weights onto `mesh`, in the run's precision and with its kernels."""
        options: dict[str, Any] = {"kernel": config.kernel, "dispatch": config.transport.build()}
        router: Any = self.model.router
        if getattr(router, "capacity", None):  # or its targets would depend on the microbatches
            options["router"] = dataclasses.replace(router, capacity=None)
        options |= {"packed": True, "quantize": self._quantize, "offload": False, **self._version}
        with _naming_the_teacher():
            return load(self.name, mesh, dtype=config.precision, **options)

    def describe(self) -> dict[str, Any]:
        """Return the teacher's entry in `run.json`. A run's checkpoint has its own settings."""
        if self.step:
            return {"name": f"{self.name} at step {self.step}"}
        return {"name": self.name, "settings": self.source.settings}

    def has_settings_of(self, described: Mapping[str, Any]) -> bool:
        """Check the architecture against an earlier `describe`, as no fingerprint covers it."""
        settings = described.get("settings")
        return bool(self.step) or not settings or to_config(settings) == self.model

    def check_tokenizer(self, student: Source, vocab_size: int) -> None:
        """Refuse a teacher whose ids stand for other tokens than the `student`'s."""
        ours, theirs = _vocabulary(student), _vocabulary(self.source)
        sizes = vocab_size, self.model.vocab_size
        if ours is None or theirs is None:  # token ids, with no tokenizer to compare
            if sizes[0] != sizes[1]:
                raise UsageError(
                    f"The student has a vocabulary of {sizes[0]:,} and the teacher {self.name} one "
                    f"of {sizes[1]:,}, and only a tokenizer.json for both could show that they "
                    "share their tokens. Add those files, or use another teacher."
                )
            return
        names = [{i: token for token, i in each.items()} for each in (ours, theirs)]
        if ids := sorted({i for i, _ in names[0].items() ^ names[1].items()}):
            first = [f"{each[ids[0]]!r:.40}" if ids[0] in each else "unused" for each in names]
            raise UsageError(
                f"The teacher {self.name} has another tokenizer: {len(theirs):,} tokens to the "
                f"student's {len(ours):,}, and {len(ids):,} ids differ. Id {ids[0]} is {first[0]} "
                f"for the student and {first[1]} for the teacher. Use a teacher with the student's "
                "tokenizer, or give a new student the teacher's with data.tokenizer."
            )
        if min(sizes) < (needed := min(max(names[0]) + 1, sizes[0])):
            raise UsageError(
                f"The teacher {self.name} predicts only {sizes[1]:,} of the student's {needed:,} "
                "tokens. Use a teacher with the whole vocabulary."
            )


class Teacher:
    """A teacher on the devices of a run. Its weights are read at their first use.

    Attributes:
        mesh: The run's mesh, with no pipeline and an expert axis that suits the teacher.
        sharded: Whether the devices share out all of its weights, and gather a block at a time.
    """

    def __init__(self, files: TeacherFiles, config: Config, devices: Mesh) -> None:
        self.files, self._config, self._devices = files, config, devices
        self._dtype = DTYPES[config.precision]
        self.mesh = _mesh_for(files, devices)
        room = _REPLICATED_SHARE * (config.memory or device_memory(devices))
        crowded = config.zero.stage == 3 or self.weight_bytes(sharded=False) > room
        self.sharded = crowded and devices.size > 1

    def weight_bytes(self, sharded: bool) -> int:
        """Count the bytes of the weights on one device."""
        params = variables(self.files.shapes, nnx.Param)
        return sum(
            math.prod(layout.local_shape(sharded)) * self._itemsize(params[path])
            for path, layout in self._layouts.items()
        )

    @property
    def reserved_bytes(self) -> int:
        """Estimate a device's bytes: the weights, one block of them widened, and the outputs."""
        model, data = self.files.model, self._config.data
        blocks: dict[Any, float] = {}
        tables = variables(self.files.shapes, LookupTable).values()  # each is gathered whole
        for path, param in variables(self.files.shapes, nnx.Param).items():
            if stacked_axes(param) and (self.sharded or is_packed(path, param)):
                size = math.prod(shape_of(param)[1:]) / self._layouts[path].split.ways
                blocks[path[:2]] = blocks.get(path[:2], 0) + size * (not is_scales(path, param))
        shape = MeshShape.of(self._devices)
        rows = math.ceil(data.batch_size * shape.context / shape.devices)
        outputs = model.d_model * (rows * data.seq_len + model.vocab_size)
        values = max(blocks.values(), default=0) + outputs
        values += self.sharded * sum(math.prod(table.shape) for table in tables)
        return self.weight_bytes(self.sharded) + int(values * self._dtype.itemsize)

    @property
    def fingerprint(self) -> str:
        """Return a checksum of the weights, which no mesh changes."""
        return self._loaded[2]

    def load(self) -> None:
        """Read the weights now, if they have not been read."""
        _ = self._loaded
        gc.collect()  # Flax's filters leave cycles, which would keep the weights as they were read

    def output_shapes(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the shapes of what `annotate` adds to `batch`."""
        d, vocab = self.files.model.d_model, self.files.model.vocab_size
        return {
            "teacher_features": jax.ShapeDtypeStruct((*batch["tokens"].shape, d), self._dtype),
            "teacher_head": Shared(jax.ShapeDtypeStruct((d, vocab), self._dtype)),
        }

    def annotate(self, trainer: Trainer, batch: Mapping[str, Any]) -> PlacedBatch:
        """Run the teacher on `batch`, and place both the batch and its outputs for `trainer`."""
        model, head, _ = self._loaded
        # With a microbatch for each turn, each device gets the rows that the trainer gives it.
        turns = microbatches_per_stage(trainer.mesh, trainer.microbatches)
        rows = place_batch(batch, model.mesh, turns)
        with jax.set_mesh(model.mesh):
            features = wait_on_cpus(_features(model, rows, turns), model.mesh)
        placed = trainer.place({**batch, "teacher_head": Shared(head)})
        features = put(features, placed.arrays["tokens"].sharding)
        return dataclasses.replace(placed, arrays=placed.arrays | {"teacher_features": features})

    @functools.cached_property
    def _layouts(self) -> dict[Any, Any]:
        return model_layouts(self.files.shapes, self.mesh, shard=True)[1]

    def _itemsize(self, param: nnx.Variable) -> int:
        is_cast = is_float(param) and not isinstance(param, Fp32Param)
        return (self._dtype if is_cast else param.dtype).itemsize

    @functools.cached_property
    def _loaded(self) -> tuple[InferenceModel, Array, str]:
        """Return the model, its head on every device, and its fingerprint."""
        model = self.files.load(self.mesh, self._config)
        weights = {path_name(path): x for path, x in variables(model, WEIGHT).items()}

        def summarise(model: Transformer) -> tuple[Array, dict[str, Array]]:
            arrays = {path_name(p): x.get_value() for p, x in variables(model, WEIGHT).items()}
            return model.head_matrix.astype(self._dtype), fingerprints(arrays, weights, self._dtype)

        whole = NamedSharding(model_layouts(model, self.mesh, shard=False)[0], P())
        head, sums = jax.jit(summarise, out_shardings=whole)(model)
        checksum = zlib.crc32(repr(sorted((n, int(x)) for n, x in sums.items())).encode())
        placed = shard_for_inference(model, self.mesh, splits_rows=True, sharded=self.sharded)
        return placed, head, f"{checksum:08x}"


@functools.partial(jax.jit, static_argnums=2)
def _features(teacher: InferenceModel, batch: dict[str, Array], turns: int) -> Array:
    def on_device(model: Transformer, batch: dict[str, Array]) -> Array:
        forward = functools.partial(teacher_features, model)
        return lax.map(forward, batch) if turns > 1 else forward(batch)

    specs = batch_specs(batch, teacher.mesh, turns)
    return teacher.on_devices(on_device, (specs,), specs["tokens"])(batch)


def _mesh_for(files: TeacherFiles, devices: Mesh) -> Mesh:
    """Return a mesh of the same devices with the longest expert axis that the teacher can use."""
    shape = MeshShape.of(devices)
    with _naming_the_teacher():
        describe(files.model).check_context(shape.context)

    def mesh(expert: int) -> Mesh:
        order = list(devices.devices.flat)
        return make_mesh(shape.devices // expert, expert, context=shape.context, devices=order)

    for expert in reversed(divisors(shape.expert)[1:]):
        with suppress(UsageError):
            model_layouts(files.shapes, mesh(expert), shard=False)
            return mesh(expert)
    return mesh(1)


def _vocabulary(source: Source) -> dict[str, int] | None:
    return source.tokenizer().get_vocab() if TOKENIZER in dict(source.assets) else None


@contextmanager
def _naming_the_teacher() -> Iterator[None]:
    try:
        yield
    except (UsageError, RunError) as error:
        raise type(error)(f"objective.teacher: {error}") from None
