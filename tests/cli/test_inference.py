"""`jaxmoe eval`, `jaxmoe experts`, `jaxmoe generate` and `load`, on runs and on models."""

import itertools
import json
import math
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxmoe import UsageError, load
from jaxmoe.checkpoint import Checkpoints
from jaxmoe.cli import main
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.run import evaluate_model, train
from jaxmoe.experiments.trained.completion import Prompt, PromptReader, text_pieces
from jaxmoe.experiments.trained.export import export_run
from jaxmoe.experiments.trained.overlap import describe_overlap
from jaxmoe.experiments.trained.saved_run import saved_run
from jaxmoe.mesh import make_mesh
from jaxmoe.models import Source, read_source, to_hf
from tests.data.corpora import conversation, json_lines
from tests.models.tiny import random_model, run, weights

WORDS = ["<s>", "</s>", "<user>", "<bot>", "<end>", "a", "b", "c", "\x1b[2J"]
TEMPLATE = (
    "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }} {{ m.content }} "
    "<end> {% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def save(model, folder):
    to_hf(model, folder)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 16}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def model():
    return random_model(vocab_size=len(WORDS), num_layers=1)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A model whose next token is a function of the last one alone."""
    model = random_model(vocab_size=len(WORDS), num_layers=1, num_experts=0)
    model = jax.tree.map(np.zeros_like, model)
    head = np.zeros((16, len(WORDS)), np.float32)
    head[ids("<s> a b \x1b[2J <bot> c <end>"), ids("b b \x1b[2J </s> c <end> a")] = 1
    model.embed.embedding.set_value(np.eye(len(WORDS), 16, dtype=np.float32))
    model.norm.scale.set_value(np.ones(16, np.float32))
    model.head.kernel.set_value(head)
    return save(model, tmp_path_factory.mktemp("scripted"))


@pytest.fixture
def jaxmoe(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXMOE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the command sets JAX's variables
    monkeypatch.setattr("jaxmoe.utils.caches.keep_compiled_programs", lambda: None)

    def call(*args):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, args)])
        return ended.value.code, *capsys.readouterr()

    return call


def losses(model, tokens):
    """Each later token's cross-entropy, from the whole logits of one unpadded sequence."""
    logits = np.asarray(run(model, np.array([tokens[:-1]]))[0][0], np.float64)
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]


@pytest.mark.parametrize("mesh", ["2x2", pytest.param("2x2,context=2", marks=pytest.mark.slow)])
def test_eval_scores_only_answers_on_any_mesh(jaxmoe, model, folder, tmp_path, mesh):
    pairs = [("a", "b c c"), ("c b", "a a"), ("a b c", "b")] * 2
    records = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in pairs
    ]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, records)))
    expected = np.concatenate(
        [
            losses(model, ids(f"<user> {q} <end> <bot> {a} <end>"))[-len(ids(a)) - 1 :]
            for q, a in pairs
        ]
    )
    flags = f"--data chat.jsonl --json --mesh {mesh} --set data.batch_size=1"
    status, out, _ = jaxmoe("eval", folder, *flags.split())
    wanted = {"loss": expected.mean(), "perplexity": math.exp(expected.mean()), "tokens": 18}
    assert (status, json.loads(out)) == (0, pytest.approx(wanted, rel=1e-5))


@pytest.mark.slow
def test_eval_weights_batches_by_their_tokens(model, folder, tmp_path):
    tokens = np.random.default_rng(0).integers(5, 8, 20).tolist()
    np.save(tmp_path / "ids.npy", np.array(tokens, np.int32))
    expected = np.concatenate([losses(model, tokens[i : i + 9]) for i in (0, 8, 16)])
    sizes = {"data.seq_len": 8, "data.batch_size": 2}
    found = evaluate_model(folder, tmp_path / "ids.npy", overrides=sizes)
    assert (found.loss, found.tokens) == (pytest.approx(expected.mean(), rel=1e-5), 19)


@pytest.fixture
def two_sources(tmp_path):
    """Write a text and a conversation under one file name, and return their flags."""
    for name, record in (("text", {"text": "a b c a"}), ("chat", conversation("a b", "c"))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.jsonl").write_text(json_lines([record]))
    paths = "text/data.jsonl", "chat/data.jsonl", "./text/data.jsonl"
    return "--set=data.seq_len=8", "--set=data.batch_size=2", *(f"--data={path}" for path in paths)


def test_eval_gives_each_sources_loss(jaxmoe, model, folder, two_sources):
    expected = {
        "text/data.jsonl": losses(model, ids("</s> a b c a </s>")),
        "chat/data.jsonl": losses(model, ids("<user> a b <end> <bot> c <end>"))[-2:],
    }
    found = json.loads(jaxmoe("eval", folder, *two_sources, "--json")[1])
    means = {name: pytest.approx(each.mean(), rel=1e-5) for name, each in expected.items()}
    assert {name: source["loss"] for name, source in found["sources"].items()} == means
    assert found["loss"] == pytest.approx(np.concatenate([*expected.values()]).mean(), rel=1e-5)
    lines = jaxmoe("eval", folder, *two_sources)[1].splitlines()
    assert [line.split()[0] for line in lines] == [*(f"{name}:" for name in expected), "Loss"]


def test_experts_prints_json_or_findings_and_writes_a_page(jaxmoe, model, folder, two_sources):
    status, out, _ = jaxmoe("experts", folder, *two_sources, "--json")
    found = json.loads(out, parse_constant=pytest.fail)
    assert (status, found["layers"], Path("experts.html").exists()) == (0, [0], False)
    read = {"text/data.jsonl": "</s> a b c a", "chat/data.jsonl": "<user> a b <end> <bot> c"}
    for name, source in found["sources"].items():
        tokens = ids(read.pop(name))
        load = run(model, np.array([tokens]))[1].load.tolist()
        assert (source["tokens"], source["load"]) == (len(tokens), [load])
        assert [*map(bool, source["saliency"][0])] == [*map(bool, load)]
    assert not read

    status, out, _ = jaxmoe("experts", folder, two_sources[2], *two_sources[:2])
    assert status == 0 and out.startswith("data.jsonl is too little data")
    assert out.partition(". ")[0] in Path("experts.html").read_text()


def test_experts_refuses_a_dense_model(jaxmoe, scripted):
    status, _, error = jaxmoe("experts", scripted, "--data", "missing.txt")
    assert status == 2 and "is dense" in error


@pytest.mark.slow
def test_a_run_and_its_base_score_the_same_tokens(folder, tmp_path):
    """The run scores prompts too, and its rows are too short for 10 of the 50 conversations."""
    answers = [*map(" ".join, itertools.product("abc", repeat=4))][:40] + ["a " * 20] * 10
    path, said = tmp_path / "chat.jsonl", []
    path.write_text(json_lines(conversation("a", answer) for answer in answers))
    data = {
        "path": str(path),
        "seq_len": 12,
        "batch_size": 2,
        "too_long": "drop",
        "train_on": "all",
    }
    config = {"init": str(folder), "data": data, "steps": 1, "mesh": "1x1"}
    result = train(load_config(None, config), tmp_path / "run")
    after = evaluate_model(result.folder, path, say=said.append)
    assert after.tokens == evaluate_model(folder, path).tokens == 40 * 5 + 10 * 21
    assert "holds 38 of these 50 examples (76%)" in said[-1]
    path.write_text(json_lines([conversation("b", "c")]))
    assert "has changed since" in describe_overlap(saved_run(result.folder), [path])


@pytest.mark.slow
def test_a_run_is_asked_like_its_base_which_of_a_text_and_a_conversation_to_score(folder, tmp_path):
    path = tmp_path / "both.jsonl"
    answers = map(" ".join, itertools.product("abc", repeat=2))
    path.write_text(json_lines(conversation("a", answer) | {"text": answer} for answer in answers))
    data = {"path": str(path), "seq_len": 12, "batch_size": 2, "train_on": "assistant"}
    config = {"init": str(folder), "data": data, "steps": 1, "mesh": "1x1"}
    result = train(load_config(None, config), tmp_path / "run")
    for model in (result.folder, folder):
        with pytest.raises(UsageError, match="both 'text' and a conversation"):
            evaluate_model(model, path)
        found = evaluate_model(model, path, overrides={"data.train_on": "assistant"})
        assert found.tokens == 9 * 3


def test_a_run_knows_its_own_text_by_its_content(unbroken, tiny, tmp_path):
    saved, text = saved_run(unbroken[0].folder), (tiny.parent / "text.txt").read_text("utf-8")
    (path := tmp_path / "a.jsonl").write_text(json_lines([{"text": text.strip()}, {"text": "New"}]))
    assert "holds 1 of these 2 documents (50%)" in describe_overlap(saved, [path])
    assert "holds 1 of these 1 " in describe_overlap(saved, [tiny.parent / "text.txt"])
    path.write_text(json_lines([{"text": "New"}]))
    assert describe_overlap(saved, [path]) is None


def test_generate_stops_at_an_end_token_and_spells_out_control_codes(jaxmoe, scripted):
    assert jaxmoe("generate", scripted, "c a", "--max-new-tokens", 6) == (0, " b \\x1b[2J\n", "")


@pytest.mark.slow
def test_generate_answers_in_a_chat_and_says_where_it_cut(jaxmoe, scripted):
    assert jaxmoe("generate", scripted, "a", "--chat", "--max-new-tokens", 6) == (0, " c\n", "")
    status, out, err = jaxmoe("generate", scripted, "", "--max-new-tokens", 1, "--mesh", "2x1")
    assert (status, out) == (0, " b\n") and "Stopped at --max-new-tokens 1" in err
    with pytest.warns(UserWarning, match="more than the 16"):
        jaxmoe("generate", scripted, "a")


@pytest.mark.slow
def test_generate_answers_a_file_of_prompts_in_order(jaxmoe, scripted, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("c a\n\nb\n<bot>\n")
    status, out, err = jaxmoe("generate", scripted, "--prompts", path, "--max-new-tokens", 3)
    assert [tuple(json.loads(line).values()) for line in out.splitlines()] == [
        ("c a", " b \x1b[2J", True),
        ("b", " \x1b[2J", True),
        ("<bot>", " c <end> a", False),
    ]
    assert status == 0 and "\x1b" not in out and "in 1 of 3 answers" in err
    assert "either a text" in jaxmoe("generate", scripted, "a", "--prompts", path)[2]


def test_a_system_message_opens_each_prompt_that_has_none(folder, tmp_path):
    reader, path = PromptReader(read_source(folder), False, system="c"), tmp_path / "prompts.jsonl"
    asked = [{"role": "user", "content": "b"}]
    path.write_text(json_lines([{"prompt": "b"}, {"messages": asked, "system": "a"}]))
    found = [reader.text("b"), *(prompt for _, prompt in reader.file(path))]
    texts = (f"<user> {system} <end> <user> b <end> <bot>" for system in "cca")
    assert found == [(ids(text), ids("</s> <end>")) for text in texts]
    for record, message in (({"a": 1}, "no text"), (conversation("a", "b"), "the conv.* ends")):
        path.write_text(json_lines([{"prompt": "b"}, record]))
        with pytest.raises(UsageError, match=f"line 2: {message}"):
            reader.file(path)


def test_generate_reads_records_as_training_does(folder, tmp_path):
    reader, path = PromptReader(read_source(folder), False), tmp_path / "prompts.jsonl"
    asked, plain = json.dumps([{"role": "user", "content": "b"}]), "<user> b <end> <bot>"
    for record, text in (
        ({"question": "b", "answer": "a"}, plain),
        ({"prompt": "b", "system_prompt": "a"}, f"<user> a <end> {plain}"),
        ({"prompt": "b", "tools": []}, plain),
        ({"prompt": asked}, plain),
        ({"messages": asked}, plain),
    ):
        path.write_text(json_lines([record]))
        assert [prompt.tokens for _, prompt in reader.file(path)] == [ids(text)]


def test_a_run_that_fits_no_family_takes_a_prompt(folder):
    # Its files have a tokenizer and special tokens, but no model_type.
    files = {"tokenizer.json": (folder / "tokenizer.json").read_bytes()}
    files["config.json"] = b'{"bos_token_id": 0, "eos_token_id": 1}'
    assert PromptReader(Source(tuple(files.items())), chat=False).text("a b") == (ids("a b"), [1])


def test_text_comes_in_whole_characters_as_soon_as_they_are_known():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokens = iter(tokenizer.encode("é€xñ").ids[:-1])
    pieces = text_pieces(tokenizer, Prompt(tokenizer.encode("ü ").ids, []), tokens)
    assert (next(pieces), tokens.__length_hint__()) == ("é", 5)
    assert list(pieces) == ["€", "x", "\ufffd"]


@pytest.mark.slow
def test_a_run_and_its_export_load_score_and_write_alike(jaxmoe, unbroken, tiny, tmp_path):
    trained, exported, text = unbroken[0].folder, tmp_path / "exported", tiny.parent / "text.txt"
    export_run(trained, exported)
    found, expected = weights(load(trained, make_mesh(2, 2))), weights(load(exported))
    np.testing.assert_equal(found, expected)
    of_run = evaluate_model(trained, text, mesh=make_mesh(2, 2))
    assert of_run == pytest.approx(evaluate_model(exported, text), rel=1e-5)
    assert of_run.loss < evaluate_model(trained, text, step=2).loss
    flags = "def", "--max-new-tokens", 8, "--temperature", 0.7, "--top-p", 0.9, "--seed", 3
    status, out, _ = jaxmoe("generate", trained, *flags, "--mesh", "2x2")
    assert (status, out) == (0, jaxmoe("generate", exported, *flags)[1]) and out.strip()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval --data missing.txt", "missing.txt"),
        ("eval --data a.txt --set steps=3", "steps cannot be set"),
        ("eval --data a.txt --set data.seq_len=2000000000", "need at least"),
        ("eval --data chat.jsonl --set data.seq_len=4", "data.too_long=drop"),
        ("eval --data a.txt --step 2", "not a run's folder"),
        ("eval --data a.txt --mesh 2x2,context=2,pipeline=2", "--mesh data=2,expert=2,context=2."),
        ("experts --data missing.txt", "missing.txt"),
        ("experts --data a.txt --out a.txt", "nor an .html file"),
        ("experts --data a.txt --out a.txt/page.html", "a.txt"),
        ("experts --data a.txt --quantize nf4", "--set lora.quantize=nf4"),
        ("generate a --mesh 2x2,context=2", "no context can split"),
        ("generate a --top-p 0.9", "temperature 0"),
        ("generate a --max-new-tokens 0", "max_new_tokens"),
        ("generate a --precision int8", "--precision"),
        ("generate \udcff", "not valid UTF-8"),
        ("generate zebra --max-new-tokens 2", "cannot encode"),
        ("generate a --mesh 1x3 --max-new-tokens 2", "4 experts cannot be split"),
    ],
)
def test_mistakes_end_in_one_message(jaxmoe, folder, line, message):
    Path("a.txt").write_text("a b c")
    Path("chat.jsonl").write_text(json_lines([conversation("a", "b")]))
    name, *flags = line.split()
    status, out, err = jaxmoe(name, folder, *flags)
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize("moment", ["newest", "read"])
def test_a_checkpoint_may_be_deleted_while_or_after_it_is_read(copy, monkeypatch, tmp_path, moment):
    """As a live run with keep_checkpoints = 1 does: step 6 appears, and then step 4 goes."""
    four, six = (copy / "checkpoints" / f"step-{step:08}" for step in (4, 6))
    expected, waiting = weights(load(copy)), six.rename(tmp_path / "waiting")
    method = getattr(Checkpoints, moment)

    def then_replaced(*args):
        result = method(*args)
        if waiting.exists():
            waiting.rename(six)
            shutil.rmtree(four)
        return result

    monkeypatch.setattr(Checkpoints, moment, then_replaced)
    saved = saved_run(copy)
    shutil.rmtree(six)
    assert saved.step == 6
    np.testing.assert_equal(weights(saved.load()), expected)
