"""Config files, overrides, and the parsers of meshes and sizes."""

import codecs
import contextlib
import gzip
import re
import tracemalloc
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import load_config, parse_override
from jaxmoe.experiments.config.loading import KEYS
from jaxmoe.utils.units import format_bytes, parse_bytes, parse_mesh_sizes

TEXT = 'steps = 7\nfrozen = ["埋め込み"]\n[router]\nk = 1\n[zero]\nstage = 2\noffload = 0.5\n'


def write(folder, content):
    path = folder / "my run.TOML"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\n\n").strip(),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
    ],
    ids=["clean", "bom", "crlf", "cr", "blank", "utf16", "utf16-no-bom", "gzip"],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, content):
    config = load_config(write(tmp_path, content))
    assert (config.steps, config.frozen, config.router.k) == (7, ("埋め込み",), 1)
    assert (config.zero.stage, config.zero.offload) == (2, 0.5)


def test_overrides_win_and_leave_the_rest_of_a_table(tmp_path):
    config = load_config(write(tmp_path, TEXT), {"zero": 3, "precision": "BF16", "router.k": None})
    assert (config.zero.stage, config.zero.offload, config.precision) == (3, 0.5, "bf16")
    assert config.router.k == 2
    assert config.replace({"zero": None}).zero.offload is None


@pytest.mark.parametrize(
    "overrides",
    [
        {"router.capacity": 1.5, "zero.cache_bytes": "2MiB", "model.num_experts": [0, 4]},
        {"init": "some/name", "router.bias_rate": 0.01, "mesh": "2 X 4"},
    ],
)
def test_a_written_config_reads_back(tmp_path, overrides):
    config = load_config(None, overrides)
    again = load_config(write(tmp_path, config.to_toml()))
    assert again.flat() == config.flat()
    assert overrides.keys() & again.flat().keys()


def test_an_imported_router_is_not_overridden_by_defaults():
    assert load_config(None, {"init": "some/name"}).to_dict()["router"] == {}


def test_paths_start_from_the_config_and_flags_from_here(tmp_path, monkeypatch):
    for folder in ("there", "here"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.txt").touch()
    monkeypatch.chdir(tmp_path / "here")
    file = write(tmp_path / "there", 'data = "a.txt"')
    assert Path(load_config(file).data.path).parent.name == "there"
    assert Path(load_config(file, {"data.path": "a.txt"}).data.path).parent.name == "here"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nstpes = 3", "line 2: Unknown key 'stpes'. Did you mean steps?"),
        ("[model]\n\nbatch_size = 3", "line 3: Unknown key 'model.batch_size'. Did you mean data."),
        ("[optimizer]\nlr = 0.1", "Did you mean optimizer.learning_rate?"),
        ("[nonsense]", "Unknown key 'nonsense'"),
        ("steps = 0", "line 1: steps should be greater than or equal to 1, not 0."),
        ("steps = 1e30", "steps should be a whole number that is not negative and below 2,147,"),
        ("model.num_experts = []", "should have at least one entry, not []."),
        ('data = "~\\u0000"', "line 1: data.path holds a NUL"),
        ("steps = true", "must be a number, not true"),
        ("steps = 2.5", "steps should be a valid integer, not 2.5."),
        ("[optimizer]\nlearning_rate = nan", "line 2: optimizer.learning_rate should be a finite"),
        ("[optimizer]\nlearning_rate = -1", "should be greater than 0, not -1."),
        ("memory = 0", "memory should be greater than 0"),
        ("memory = 24", "is 24 bytes. Give a unit, as in 24GB."),
        ("lora.quantize = 'none'", "or give it no value: --set lora.quantize="),
        ("lora.quantize = false", "or give it no value: --set lora.quantize="),
        ("lora = 'none'", "To unset lora, leave it out"),
        ("memory = 'None'", "--set memory="),
        ("zero = 4", "zero.stage should be less than or equal to 3"),
        ("precision = 'fp8'", "'fp32', 'bf16' or 'fp16', not 'fp8'"),
        ("model = 3", "model is a table"),
        ("[router.capacity]\nminimum = 3", "router.capacity.factor is missing"),
        ("mesh = 'data=2,tensor=2'", "no tensor parallelism"),
        ("init = 'a/b'\nmodel.d_model = 8", "line 2: model.d_model cannot be set with init"),
        ("data.encoding = 'rot13'", "not a text encoding"),
        ("steps = 1\nsteps = 2", "line 2"),
        ("steps = 1\n# caf\xe9".encode("latin-1"), "line 2: byte 0xe9 is not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load_config(write(tmp_path, text))


EXCESSIVE = {
    "gzip": (gzip.compress(b"#" * 2**20, mtime=0) * 1024, "too large"),
    "dotted key": ("a." * 40_000 + "a = 1", "more than 32 parts"),
    "quoted table": ("[" + """ "a\\"" . 'b' .""" * 5000 + "c]", "more than 32 parts"),
    "many keys": ("".join(f"k{i}{'.a' * 30} = 1\n" for i in range(9000)), "65,536 dots"),
    "list": ("frozen = [" + "1," * 17_000 + "]", "at most 16,384 entries"),
    "nesting": ("steps = " + "[" * 10**5, "nested too deeply"),
    "long key": ("a" * 10**5 + " = 1", "Unknown key"),
    "digits": ("steps = 0x" + "f" * 10**4, "steps should be less than"),
    "spaces": ("mesh = 'a" + " " * 500_000 + "b'", "Cannot read the mesh"),
}


@pytest.mark.parametrize("name", EXCESSIVE)
def test_a_config_past_the_limits_gets_a_short_refusal_in_little_memory(tmp_path, name):
    content, message = EXCESSIVE[name]
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=message) as refusal:
            load_config(write(tmp_path, content))
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    assert len(str(refusal.value)) < 600


def test_a_bad_entry_of_a_list_is_the_only_complaint():
    with pytest.raises(UsageError, match=r"^model\.num_experts should be a valid integer[^\n]*$"):
        load_config(None, {"model.num_experts": "4,8"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("router.k = 1", ("router.k", 1)),
        ("precision=bf16", ("precision", "bf16")),
        ("model.num_experts=[0, 4]", ("model.num_experts", [0, 4])),
        ("data.path=2024", ("data.path", "2024")),
        ("mesh=data=2,expert=2", ("mesh", "data=2,expert=2")),
        ("router.capacity=", ("router.capacity", None)),
    ],
)
def test_overrides_as_typed(text, expected):
    assert parse_override(text) == expected


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[3] / "docs" / "config.md").read_text()
    names = {key.rpartition(".")[2] for key in KEYS}
    assert not [name for name in names if not re.search(rf"[`.\[]{name}[`.\]]", manual)]


sizes = st.integers(1, 4096)
gaps = st.sampled_from(["", " ", "  ", "\t"])


@given(sizes | st.just(-1), sizes, gaps, st.booleans(), st.sampled_from([str.lower, str.upper]))
def test_a_mesh_in_any_order_case_and_spacing(data, expert, gap, swap, case):
    parts = [f"data{gap}={gap}{data}", f"expert{gap}={gap}{expert}"]
    for text in (f"{gap},{gap}".join(parts[::-1] if swap else parts), f"{data}{gap}x{gap}{expert}"):
        assert parse_mesh_sizes(case(gap + text + gap)) == (data, expert, 1, 1)


@pytest.mark.parametrize(
    "text", ["", "4", "2x2x2", "0x2", "-1x-1", "-2x2", "data=2,data=2", "data=1.5", "2,4", "data="]
)
def test_a_mesh_that_is_unclear_is_refused(text):
    with pytest.raises(UsageError, match="mesh"):
        parse_mesh_sizes(text)


def test_a_context_or_pipeline_of_one_is_never_written():
    def stored(text):
        return load_config(None, {"mesh": text}).mesh

    assert stored("16x8") == stored("pipeline=1 context=1 expert=8 data=16") == "data=16,expert=8"
    assert stored("-1x8, pipeline=4, context=2") == "data=-1,expert=8,context=2,pipeline=4"
    with pytest.raises(UsageError, match="impossible"):
        stored("2x2,context=-1")


@given(st.integers(0, 10**6), gaps)
def test_sizes(number, gap):
    assert parse_bytes(number) == number
    assert parse_bytes(f"{number}{gap}GB") == parse_bytes(f"{number}g") == number * 10**9
    assert parse_bytes(f"{number}.5{gap}MiB") == number * 2**20 + 2**19
    assert parse_bytes(format_bytes(number * 1234)) == pytest.approx(number * 1234, rel=0.006)


@given(st.text("dataexpr=,x-10. GiB[]\"'\n"), st.sampled_from(sorted(KEYS)))
def test_any_text_is_read_or_refused_but_never_crashes(text, key):
    with contextlib.suppress(UsageError):
        assert all(size == -1 or size > 0 for size in parse_mesh_sizes(text))
    with contextlib.suppress(UsageError):
        assert parse_bytes(text) >= 0
    with contextlib.suppress(UsageError):
        assert load_config(None, dict([parse_override(f"{key}={text}")])).steps > 0


scalars = st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | st.text() | st.dates()
names = st.sampled_from(sorted({key.rpartition(".")[2] for key in KEYS}))
values = st.recursive(scalars, lambda x: st.lists(x) | st.dictionaries(names, x), max_leaves=4)


def assert_refused_or_read_back(folder, content):
    try:
        config = load_config(write(folder, content))
    except UsageError:
        return
    assert load_config(write(folder, config.to_toml())).flat() == config.flat()


@settings(max_examples=300)
@given(st.sampled_from(sorted(KEYS)), values)
def test_any_value_at_any_key(tmp_path_factory, key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    assert_refused_or_read_back(tmp_path_factory.getbasetemp(), tomli_w.dumps(value))


@settings(max_examples=200)
@given(
    st.sampled_from([TEXT.encode(), TEXT.encode("utf-16"), gzip.compress(TEXT.encode(), mtime=0)]),
    st.integers(0, 99),
    st.integers(0, 9),
    st.binary(max_size=4),
)
def test_any_damage_to_a_file(tmp_path_factory, content, at, cut, noise):
    damaged = content[:at] + noise + content[at + cut :]
    assert_refused_or_read_back(tmp_path_factory.getbasetemp(), damaged)


@pytest.mark.parametrize("text", ["[lora]", "lora = {}", "[lora]\n# rank = 8\n[data]"])
def test_an_empty_table_turns_its_feature_on(text, tmp_path):
    (file := tmp_path / "config.toml").write_text(text)
    config = load_config(file)
    assert config.lora.rank == config.replace({"steps": 3}).lora.rank == 16
    assert load_config(file, {"lora.rank": 4}).replace({"lora": {}}).lora.rank == 4
    assert load_config(file, {"lora": None}).lora is None
    assert load_config(None, {"loss_scale": {}}).loss_scale is not None
