import dataclasses
import json
import math
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxmoe
from benchmarks.cards import TARGETS
from benchmarks.roofline.job import CONFIG as REFERENCE_JOB
from benchmarks.roofline.job import ReferenceJob
from jaxmoe import UsageError
from jaxmoe.cli import main
from jaxmoe.distributed.devices import GPU_MEMORY_FRACTION
from jaxmoe.experiments.config import build, load_config, parse_override
from jaxmoe.experiments.hardware import parse_hardware
from jaxmoe.experiments.plan import PROFILES, plan
from jaxmoe.experiments.plan.floor import least_bytes
from jaxmoe.experiments.plan.layout import Layout
from jaxmoe.experiments.plan.planner import Planner
from jaxmoe.experiments.plan.probes import MoECall
from jaxmoe.experiments.plan.program import flatten_jaxpr
from jaxmoe.experiments.plan.request import read_request
from jaxmoe.experiments.plan.timing import skew
from jaxmoe.experiments.plan.traffic import Exchange, Transfer
from jaxmoe.experiments.workload import Workload
from jaxmoe.mesh import MeshShape, parse_mesh_shape
from jaxmoe.models import read_config
from jaxmoe.models.flops import flops_per_token

DEEPSEEK = Path(__file__).with_name("deepseek_v3.json")
WIDTH, HIDDEN, EXPERTS, ROWS, LENGTH = 64, 128, 4, 16, 512
EXPERT_WEIGHTS, DENSE_WEIGHTS = EXPERTS * 3 * WIDTH * HIDDEN, WIDTH * EXPERTS


def own(experts=EXPERTS, **options):
    def model(rngs):
        return jaxmoe.MoE(WIDTH, HIDDEN, experts, router=jaxmoe.TopK(1), rngs=rngs)

    batch = jax.ShapeDtypeStruct((ROWS, LENGTH, WIDTH), jnp.float32)
    return Workload(model, lambda m, x: m(x)[0].mean(), optax.adam(1e-3), batch, **options)


def by_layout(result):
    return {(r.data, r.expert, r.zero, r.microbatches): r for r in result.rows}


@pytest.fixture(scope="module")
def small():
    return plan(own(), devices=4, devices_per_host=2)


def test_every_valid_layout_is_listed(small):
    meshes, stages, counts = [(4, 1), (2, 2), (1, 4)], range(4), [1, 2, 4]
    assert by_layout(small).keys() == {(*m, z, n) for m in meshes for z in stages for n in counts}
    assert {row.expert for row in plan(own(experts=6), devices=4).rows} == {1, 2}
    cached = own(zero=jaxmoe.Zero(3, cache_bytes=1))
    assert {row.zero for row in plan(cached, devices=4).rows} == {3}


def test_state_follows_the_zero_paper(small):
    rows, replica = by_layout(small), DENSE_WEIGHTS + EXPERT_WEIGHTS / 2
    shard = (DENSE_WEIGHTS + EXPERT_WEIGHTS) / 4
    for stage, size in enumerate([12 * replica, *[4 * replica + 8 * shard] * 2, 12 * shard]):
        assert rows[2, 2, stage, 1].state_bytes == pytest.approx(size, abs=64)


def test_traffic_is_split_by_axis_and_host(small):
    rows = by_layout(small)
    paired = rows[2, 2, 0, 1].traffic  # each host holds one expert group
    assert paired["data"] == {"within": 0, "between": 4 * EXPERT_WEIGHTS / 2}
    assert paired["expert"]["between"] == 0 < paired["expert"]["within"]
    spread = rows[1, 4, 0, 1].traffic  # of a device's three peers, two are on the other host
    assert spread["data"] == {"within": 0, "between": 0}
    assert spread["expert"]["between"] == pytest.approx(2 * spread["expert"]["within"], rel=0.01)
    assert Transfer("all-reduce", range(16), 1, 1).share_between_hosts(8) == 1 / 15


def test_hardware_changes_times_but_not_bytes(small):
    slow = plan(own(), devices=4, devices_per_host=2, hardware="H100, network=1 MB/s")
    for layout, row in by_layout(slow).items():
        fast = by_layout(small)[layout]
        assert row.estimated_seconds > fast.estimated_seconds
        timed = ("estimated_seconds", "seconds", "tokens_per_second", "mfu")
        assert dataclasses.replace(row, **{name: getattr(fast, name) for name in timed}) == fast
    assert parse_hardware("a100,memory=40GB,flops=1e14") == dataclasses.replace(
        PROFILES["a100"], memory=40 * 10**9, flops=1e14
    )


def test_the_recommendation_is_the_fastest_that_fits(small):
    assert small.recommended.estimated_seconds == min(r.estimated_seconds for r in small.rows)
    tight = plan(own(), devices=4, devices_per_host=2, memory=small.recommended.peak_bytes - 1)
    best = tight.recommended
    assert tight.fits(best) and best != small.recommended
    assert f"make_mesh(data={best.data}, expert={best.expert}), zero=" in tight.command
    assert "estimate" in str(tight)


def test_what_would_fit_does_fit():
    def model(rngs):
        return jaxmoe.Stack(lambda r: jaxmoe.MoE(256, 1024, 8, rngs=r), 64, rngs=rngs)

    def heavy(rows, **options):
        batch = jax.ShapeDtypeStruct((rows, 16, 256), jnp.float32)
        return own().replace(model=model, batch=batch, **options)

    result = plan(heavy(2), devices=2, memory="2GB")
    assert result.recommended is None and result.command is None
    assert str(result).startswith("Nothing fits in 2 GB per device. What would:\n- 4 devices and")
    assert "a batch of 4 rows" in result.remedies[0] and "LoRA" in result.remedies[2]
    assert plan(heavy(4), devices=4, memory="2GB").recommended
    roomier = plan(heavy(2), devices=2, memory=result.remedies[1].partition(" per device")[0])
    assert "zero=jaxmoe.Zero(3, offload=1.0)" in roomier.command
    assert "of each host's memory" in str(roomier)
    assert "More devices would not" in str(plan(heavy(2), devices=2, memory="1MB"))


@pytest.mark.parametrize(
    ("remat", "sends", "products"),
    [("everything", 6, 6), ("full", 6, 6), ("matmuls", 6, 3), ("none", 3, 3)],
)
def test_recomputation_is_read_from_the_trace(remat, sends, products):
    def model(rngs):
        return jaxmoe.Stack(lambda r: jaxmoe.MoE(WIDTH, 8, 4, rngs=r), 3, remat=remat, rngs=rngs)

    (call,) = Planner(own().replace(model=model), PROFILES["h100"], 1).trace.calls
    assert (call.layers, call.sends, call.products, call.tokens) == (3, sends, products, LENGTH)


def test_on_gpus_full_remat_keeps_the_output_of_attention():
    def activations(remat):
        model = {"num_layers": 32, "num_experts": 0, "d_model": 64, "num_heads": 2}
        settings = {"remat": remat, "model": model, "data": {"batch_size": 3, "seq_len": 128}}
        workload = read_request(None, settings, 1).workload
        return Planner(workload, PROFILES["h100"], 1).trace.activation_bytes

    outputs = 32 * 128 * 64 * 4
    assert activations("full") - activations("everything") == pytest.approx(outputs, rel=0.1)


def test_fused_and_dead_values_take_no_memory():
    def f(x, w):
        jnp.sort(x)
        return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w) * 2 + 1, None), x, length=5)[0].sum()

    program = flatten_jaxpr(jax.make_jaxpr(f)(jnp.ones((10, 4)), jnp.ones((4, 4))))
    assert program.flops() == 5 * 2 * 10 * 4 * 4
    # The loop's result, and inside it the product and the next carry.
    assert max(size for _, size in program.alive(lambda aval: aval.size)) == 3 * 40


@pytest.mark.parametrize(("read_again", "buffers"), [(False, 1), (True, 2)])
def test_a_scatter_overwrites_an_operand_that_nothing_else_reads(read_again, buffers):
    def f(x, index):
        ordered = jnp.sort(x)
        return ordered.at[index].add(1), ordered if read_again else None

    program = flatten_jaxpr(jax.make_jaxpr(f)(jnp.ones(100), jnp.arange(2)))
    assert max(size for _, size in program.alive(lambda aval: aval.size)) // 100 == buffers


def test_deepseek_v3_on_2048_devices(tmp_path, capsys):
    folder = tmp_path / "my model"
    folder.mkdir()
    before = len(jax.live_arrays())
    path = shutil.copy(DEEPSEEK, f"{folder}/config.json")
    with pytest.raises(SystemExit, match="0"):
        main(["plan", path, "--devices", "2048", "--tokens", "1T", "--set", "remat=full", "--json"])
    assert all(array.size < 10**6 for array in jax.live_arrays()[before:])
    result = json.loads(capsys.readouterr().out)
    best, model = result["recommended"], read_config(folder)
    assert round(result["parameters"] / 1e9) == 671
    assert best["peak_bytes"] < 80e9 and best["pipeline"] > 1
    assert str(folder) in shlex.split(result["command"])

    assert best["tokens_per_second"] == pytest.approx(4 * 4096 / best["estimated_seconds"])
    assert best["device_hours"] == pytest.approx(1e12 / best["tokens_per_second"] / 3600)
    assert best["days"] == pytest.approx(best["device_hours"] / 2048 / 24)
    assert sum(best["seconds"].values()) == pytest.approx(best["estimated_seconds"])
    useful = flops_per_token(model, 4096).total * best["tokens_per_second"]
    assert best["mfu"] == pytest.approx(useful / PROFILES["h100"].flops)

    # Training's quick check must never refuse a layout that fits.
    batch = {
        "init": str(folder),
        "precision": "bf16",
        "data": {"batch_size": 8192, "seq_len": 4096},
    }
    for row in result["rows"][::7]:
        zero = {"stage": row["zero"]} | {key: row[key] for key in ("offload", "reuse_fp32_param")}
        config = load_config(None, batch | {"zero": zero, "microbatches": row["microbatches"]})
        floor = least_bytes(config, model, *(row[size] for size in MeshShape._fields))
        assert row["state_bytes"] < floor < row["peak_bytes"]


@pytest.fixture(scope="module")
def reference():
    """Plans of Qwen3-30B-A3B, whose config leaves the ways to save memory open."""
    config = load_config(REFERENCE_JOB, {"zero": None})
    return lambda devices, **changes: plan(config, devices=devices, overrides=changes, tokens="1T")


def test_the_reference_job_gets_a_budget_and_the_options_that_it_needs(reference):
    result = reference(8, **{"zero.offload": 0})
    best, lines = result.recommended, str(result).splitlines()
    assert best.reuse_fp32_param and result.fits(best)
    assert "--set zero.reuse_fp32_param=true" in result.command
    assert lines[0].startswith("Recommended: mesh 1x8,") and "GPU-hours" in lines[2]
    table = [line for line in lines[:-1] if "  " in line]
    assert 1 < len(table) <= 6 and max(map(len, table)) <= 80
    assert result.text(everything=True).count("  no  ") == sum(
        not result.fits(r) for r in result.rows
    )


def test_the_reference_job_fits_an_h100_as_it_is_written():
    request = read_request(REFERENCE_JOB, {"remat": "full"}, 8)
    planner, config = request.planner(PROFILES["h100"], 8), request.config
    row = planner.estimate(Layout(MeshShape(1, 8), request.workload.zero, config.microbatches, 512))
    assert planner.with_margin(row) <= PROFILES["h100"].memory * GPU_MEMORY_FRACTION


def test_a_profile_has_the_memory_that_its_card_reports():
    for name in TARGETS.keys() & PROFILES.keys():
        assert 0.995 < PROFILES[name].memory / TARGETS[name].memory <= 1


def test_long_rows_are_shared_by_a_context(reference):
    result = reference(16, remat="full", data={"seq_len": 131072, "batch_size": 4})
    assert all(row.context >= 4 for row in result.rows)
    best = result.recommended
    assert max(best.seconds, key=best.seconds.get) == "attention" and best.seconds["context"]
    # Three times a layer: 32 heads and lcm(context, 4) of keys, each 2 x 128 wide, in bf16.
    row = next(row for row in result.rows if row.mesh == (4, 4, 8, 1))
    sent = 3 * 48 * (32 + 8) * 256 * 2 * (4 * 131072 / 16) * 7 / 8
    logits = 2 * 48 * 128 * 4 * (4 * 131072 / 16) * 7
    assert row.traffic["context"] == {"within": sent + logits, "between": 0}


def test_lora_needs_less_and_counts_only_its_own_work(reference):
    result = reference(1, remat="full", lora=8, data={"seq_len": 2048, "batch_size": 1})
    memory = result.recommended.memory
    assert memory["gradients"] + memory["optimizer"] < memory["weights"] / 10
    assert not any("Slow kernel" in note for note in result.notes)
    useful = result.recommended.mfu * result.hardware.flops / result.recommended.tokens_per_second
    full = flops_per_token(ReferenceJob.of("4k").model, 2048).total
    assert 2 / 3 < useful / full < 3 / 4  # a frozen weight has two products of the three


def test_frozen_layers_cost_no_backward_pass():
    def traced(**settings):
        request = read_request(None, {"model.num_layers": 4, "remat": "full"} | settings, 1)
        return request.planner(PROFILES["h100"], 1).trace

    frozen = traced(frozen=["embed", "layers:0-2", "experts"])
    assert [(call.forward, call.layers, call.trained) for call in frozen.calls] == [
        (3, 0, 0),
        (1, 1, 0),
    ]
    config = build.model_config(load_config(None, {"model.num_layers": 4}))
    length = load_config().data.seq_len
    assert traced().useful_flops == pytest.approx(flops_per_token(config, length).total * length)


def test_slow_kernels_are_named():
    settings = {"remat": "full", "kernel": "portable", "model.num_layers": 1}
    notes = " ".join(plan(devices=1, overrides=settings).notes)
    assert "attention uses the portable form" in notes and 'the experts use "portable"' in notes


@pytest.mark.parametrize(
    ("expert", "in_order", "placed"), [(4, 1.25, 1.03), (8, 1.59, 1.08), (16, 2.02, 1.43)]
)
def test_skew_follows_a_released_model(expert, in_order, placed):
    """The busiest device over the mean in granite-3.1-1b-a400m-instruct, which has 32 experts."""
    call = MoECall(1, 8, 8, 2, 32, (), (), None, False, True, "triton")
    moves = Exchange(call, expert, 1, False, 8, True, 1, True, False)
    assert skew(moves, "skewed") == pytest.approx(in_order, abs=0.05)
    assert skew(moves, "placed") == pytest.approx(placed, abs=0.05)
    assert skew(moves, "even") == 1


def test_the_command_gives_the_planned_config(tmp_path):
    path = tmp_path / "my config.toml"
    path.write_text('microbatches = 3\nmesh = "2x2"\n[model]\nnum_layers = 1\n')
    changes = {"model.num_experts": [5], "precision": "bf16", "data.text_key": "1"}
    changes |= {"router": {"capacity": {"factor": 2, "eval_factor": math.inf}}, "data.path": path}
    result = plan(path, devices=5, overrides=changes)
    best, (_, _, file, *words) = result.recommended, shlex.split(result.command)
    pairs = zip(words[::2], words[1::2], strict=True)
    overrides = dict(parse_override(v if k == "--set" else f"{k[2:]}={v}") for k, v in pairs)
    config = build.resolve(load_config(file, overrides))
    assert parse_mesh_shape(config.mesh) == best.mesh
    assert (config.zero.stage, config.microbatches) == (best.zero, best.microbatches)
    assert (config.data.batch_size, config.model.num_experts) == (50, (5,))
    assert (config.precision, config.remat) == ("bf16", best.remat)
    assert (config.data.text_key, config.data.path) == ("1", str(path))
    assert config.router.capacity.given() == {"factor": 2, "eval_factor": math.inf}


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("./-x.toml", "", []),
        ("\x1b[2J it's 1.toml", "", []),
        ("a.toml", "memory = '1kB'", ["--memory", "1GB"]),
        ("a.toml", "microbatches = 7\nmesh = '9x9'", ["--set", "microbatches=1"]),
        ("a.toml", "zero = {stage = 3, prefetch = 1}", ["--set", "zero="]),
    ],
    ids=["dash", "escape", "memory", "overridden", "removed"],
)
def test_train_takes_the_printed_command(tmp_path, monkeypatch, capsys, name, text, options):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("words " * 999)
    Path(name).write_text(f"{text}\ndata = 'a.txt'\nmodel.num_layers = 1\nremat = 'full'\n")
    with pytest.raises(SystemExit, match="0"):
        main(["plan", name, "--devices", "2", "--hardware", "cpu,latency=1", *options])
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    echo = ["bash", "-c", f"printf '%s\\n' {printed.splitlines()[-1]}"]
    _, *words = subprocess.check_output(echo, text=True).splitlines()
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--check"])


@pytest.mark.slow
def test_the_printed_command_trains(tmp_path, monkeypatch, capsys):
    """Two rows on four devices leave no choice but a context."""
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("words " * 999)
    Path("a.toml").write_text(
        "steps = 1\nmodel = {d_model = 8, d_hidden = 8, num_layers = 1, num_heads = 2}\n"
        "data = {path = 'a.txt', seq_len = 8, batch_size = 2, holdout = 0}\n"
    )
    with pytest.raises(SystemExit, match="0"):
        main(["plan", "a.toml", "--devices", "4", "--hardware", "cpu"])
    _, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--out", "run"])
    assert json.loads(Path("run/run.json").read_text())["mesh"]["context"] == 2
    assert math.isfinite(json.loads(Path("run/metrics.jsonl").read_text())["loss"])


@pytest.mark.parametrize(
    ("devices", "overrides", "message"),
    [
        (128, {}, "at most 64 CPU devices"),
        (2, {"frozen": "nothing"}, "matches no parameter"),
        (2, {"transport": "ragged_all_to_all"}, "no ragged all-to-all for CPUs"),
    ],
)
def test_what_train_would_refuse_is_not_planned(devices, overrides, message):
    with pytest.raises(UsageError, match=message):
        plan(devices=devices, hardware="cpu", overrides=overrides)


def test_a_layout_must_fit_in_the_share_of_a_gpu_that_jax_takes(monkeypatch):
    for name in [name for name in os.environ if name.startswith("XLA_") and "CLIENT" in name]:
        monkeypatch.delenv(name)
    options = {"devices": 1, "overrides": {"model.num_experts": 0, "data.batch_size": 1}}
    options["overrides"] |= {"remat": "full", "zero.offload": 0}
    least = min(row.peak_bytes for row in plan(**options).rows)
    assert plan(**options, memory=least + 1).recommended is None
    enough = math.ceil(least / GPU_MEMORY_FRACTION) + 1
    assert plan(**options, memory=enough).recommended
    assert plan(own(), devices=1).memory_fraction == 0.75  # one's own script gets JAX's default
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5")
    result = plan(**options, memory=enough)
    assert result.recommended is None and not any(map(result.fits, result.rows))


def test_a_model_without_experts():
    dense = own().replace(
        model=lambda rngs: nnx.Linear(WIDTH, 8, rngs=rngs), loss_fn=lambda m, x: m(x).mean()
    )
    assert all(row.memory["dispatch"] == 0 for row in plan(dense, devices=2).rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 0}, "devices must be"),
        ({"devices": 10**9}, "at most"),
        ({"devices": 3}, "such as 18"),
        ({"memory": "lots"}, "Cannot read the size"),
        ({"tokens": "many"}, "as a number of tokens"),
        ({"tokens": "0.1"}, "as a number of tokens"),
        ({"memory": 0}, "memory must be"),
        ({"memory": "24"}, "as in 24GB"),
        ({"memory": "24564"}, "as in 24564MiB"),
        ({"host_memory": 32}, "host memory of 32 is 32 bytes"),
        ({"hardware": "4090,memory=23.2"}, "as in 23.2GB"),
        ({"devices_per_host": -1}, "devices_per_host must be"),
        ({"hardware": "tpu"}, "'h100'"),
        ({"hardware": "h100,speed=1"}, "has no 'speed'"),
        ({"hardware": "h100,network=400Gb/s"}, "400Gb is in bits"),
        ({"hardware": "h100,network=400gb/s"}, "400gb is in bits"),
        ({"hardware": "h100,LINK = 3.2 Tbps"}, "3.2 Tb is in bits"),
        ({"hardware": "h100,network=400GBit/s"}, "400GBit is in bits"),
        ({"hardware": "h100,flops=nan"}, "flops must be"),
        ({"overrides": {"zero": 1}}, "for configs"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        plan(own(), **{"devices": 4} | options)


def test_a_dispatcher_of_one_s_own_is_refused():
    def own(tokens, local):
        return jaxmoe.AllToAll()(tokens, local)

    def model(rngs):
        return jaxmoe.MoE(8, 8, 4, dispatch=own, rngs=rngs)

    batch = jax.ShapeDtypeStruct((4, 8), "float32")
    workload = Workload(model, lambda moe, x: moe(x)[0].sum(), optax.sgd(1), batch)
    with pytest.raises(UsageError, match="cannot tell what the dispatcher"):
        plan(workload, devices=2)
