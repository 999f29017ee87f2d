"""Runs that start from other runs."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest

from jaxmoe import TopK, UsageError
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.folder.replacing import delete_run
from jaxmoe.experiments.plan.request import read_request
from jaxmoe.experiments.run import load, train
from jaxmoe.experiments.run.job import prepare
from jaxmoe.experiments.run.resuming import find_position
from jaxmoe.experiments.tasks.reference import rewound
from jaxmoe.experiments.trained.cards import with_run_card
from jaxmoe.experiments.trained.loading import load_source
from jaxmoe.experiments.trained.overlap import describe_held_out, describe_overlap
from jaxmoe.experiments.trained.saved_run import saved_run
from jaxmoe.experiments.trained.sources import read_sources
from jaxmoe.experiments.trained.stage import Stage
from jaxmoe.models import from_hf, to_hf
from jaxmoe.models.hf.settings import to_settings
from jaxmoe.models.merging import merged_reader
from jaxmoe.models.weights import Key, weight_reader
from tests.cli.reading import column, files, rows
from tests.data import conversations
from tests.data.conversations import bot, user
from tests.data.corpora import json_lines
from tests.models.tiny import jaxmoe, random_model, run

pytestmark = pytest.mark.slow
TOKENS = np.random.default_rng(0).integers(13, size=(4, 9))
PROMPTS = [[user(" ".join("abcd"[int(digit)] for digit in np.base_repr(n, 4)))] for n in range(24)]
FIRST = {"rank": 2, "tokens": [8], "targets": ["q", "down"]}
SECOND = {"rank": 3, "targets": ["up"]}
COMMON = {"steps": 2, "save_every": 1, "data.holdout": 0, "mesh": "1x1"}
COMMON |= {"optimizer": {"kind": "sgd", "learning_rate": 0.1}, "schedule.warmup_steps": 0}
COMMON |= {"data.seq_len": 16, "data.batch_size": 4}


def config(inputs, init, **more):
    return load_config(None, COMMON | {"init": init, "data.path": inputs / "chat.jsonl"} | more)


def assert_same_logits(model, expected):
    got, wanted = (run(each, TOKENS)[0] for each in (model, expected))
    np.testing.assert_allclose(got, wanted, atol=1e-5 * abs(wanted).max())


def assert_starts_where_the_other_ended(later, earlier):
    """Compare the first step's loss with the earlier trainer's evaluation of that batch."""
    folder = RunFolder(later.folder)
    batch = prepare(load_config(folder.config), earlier=folder).task.batch(0)
    expected = earlier.trainer.evaluate(earlier.state, batch)["nll"]
    assert rows(later.folder)[0]["nll"] == pytest.approx(float(expected), rel=1e-5)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    router = TopK(2, score="sigmoid", renormalize=True, bias_rate=0.0)
    model = random_model(vocab_size=13, num_layers=2, router=router, qk_norm="projection")
    model.source = conversations.files(
        conversations.words(), conversations.SIMPLE, eos_token="</s>"
    )
    to_hf(model, folder / "base", dtype="bf16")
    chats = ({"messages": [*prompt, bot("r s")]} for prompt in PROMPTS)
    (folder / "chat.jsonl").write_text(json_lines(chats))
    pairs = ({"prompt": p, "chosen": [bot("r")], "rejected": [bot("s")]} for p in PROMPTS)
    (folder / "pairs.jsonl").write_text(json_lines(pairs))
    return folder


@pytest.fixture(scope="module")
def first(inputs):
    return train(config(inputs, inputs / "base", lora=FIRST), inputs / "first")


@pytest.fixture(scope="module")
def continued(inputs, first):
    """Train the adapters on, in other stacks, on a mesh, with one more token. Lose `first`."""
    gone = shutil.copytree(first.folder, inputs / "gone")
    settings = {"mesh": "2x2", "frozen": ["layers:0"], "lora.tokens": [3]}
    result = train(config(inputs, gone, **settings), inputs / "continued")
    shutil.rmtree(gone)
    return result


@pytest.fixture(scope="module")
def merged(inputs, continued):
    """Train new adapters as a third stage, then lose the second."""
    gone = shutil.copytree(continued.folder, inputs / "gone too")
    result = train(config(inputs, gone, lora=SECOND), inputs / "merged")
    shutil.rmtree(gone)
    return result


def test_each_stage_starts_where_the_last_ended(first, continued, merged):
    assert_starts_where_the_other_ended(continued, first)
    assert_starts_where_the_other_ended(merged, continued)
    stored = [load_config(each.folder / "config.toml") for each in (continued, merged)]
    found = [(c.init_step, c.init_adapters, c.lora.rank, c.lora.tokens) for c in stored]
    assert found == [(2, "continue", 2, (3, 8)), (2, "merge", 3, None)]


def test_a_stage_resumes_by_its_first_command_once_the_earlier_run_is_gone(
    inputs, first, merged, tmp_path
):
    copy = shutil.copytree(merged.folder, tmp_path / "moved")
    shutil.rmtree(copy / "checkpoints" / "step-00000002")
    given = config(inputs, inputs / "gone too", lora=SECOND, init_step="best")
    for key, value in (("init_step", 1), ("init", first.folder)):
        with pytest.raises(UsageError, match=f"changes {key} from"):
            train(given.replace({key: value}), copy, resume=True)
    train(given, copy, resume=True)
    assert column(copy, "grad_norm") == column(merged.folder, "grad_norm")

    shutil.move(copy / "source" / "weights", tmp_path)
    with pytest.raises(UsageError, match="weights is missing"):
        load(copy)
    shutil.move(tmp_path / "weights", copy / "source")
    delete_run(RunFolder(copy))
    assert not (copy / "source").exists()


def test_continued_adapters_follow_their_base_and_refuse_another(inputs, continued, tmp_path):
    run, base = (shutil.copytree(x, tmp_path / x.name) for x in (continued.folder, inputs / "base"))
    moved = load_config(run / "config.toml", {"init": base})
    job = prepare(moved, earlier=RunFolder(run))
    assert find_position(job, RunFolder(run), print).step == 2
    (run / "config.toml").write_text(moved.to_toml())
    (base / "config.json").write_text((base / "config.json").read_text().replace("1e-05", "1e-04"))
    with pytest.raises(UsageError, match="has changed since the run began"):
        load(run)


@pytest.mark.parametrize("name", ["continued", "merged"])
def test_a_stage_exports_once_the_earlier_run_is_gone(inputs, name, request, tmp_path):
    result, adapter = request.getfixturevalue(name), tmp_path / "adapter"
    trained = load(result.folder)
    assert jaxmoe("export", result.folder, tmp_path / "model", "--dtype", "fp32") == 0
    assert_same_logits(from_hf(tmp_path / "model"), trained)
    assert 8 in dict(load_source(tmp_path / "model").end_tokens())["config.json"]

    assert jaxmoe("export", result.folder, adapter, "--adapter") == 0
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == (str(inputs / "base") if name == "continued" else f"{adapter}-base")
    if name == "merged":
        assert jaxmoe("export", result.folder, base, "--base") == 0
    assert_peft_agrees(adapter, trained)


def assert_peft_agrees(adapter, model):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    expected = run(model, TOKENS)[0]
    logits = theirs(torch.tensor(TOKENS)).logits.detach()
    np.testing.assert_allclose(logits, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("lora", [None, SECOND | {"tokens": []}])
def test_a_merge_for_bf16_keeps_updates_far_below_its_rounding(inputs, first, lora):
    job = prepare(config(inputs, first.folder, init_adapters="merge", precision="bf16", lora=lora))
    earlier, base = job.stage.earlier, weight_reader(from_hf(inputs / "base"))
    for name, factor in earlier.arrays["params"].items():
        if name.endswith("/b"):
            earlier.arrays["params"][name] = np.full_like(factor, 2e-4)
    exact = merged_reader(earlier.exact_model())
    loaded = weight_reader(job.load_weights())
    keys = [Key(n, name) for n in (0, 1) for name in ("moe/experts/w_down", "attention/q/kernel")]
    before = np.concatenate([base(key).ravel() for key in keys])

    def update(read, dtype):
        return np.concatenate([read(k).astype(dtype).ravel() for k in keys]).astype(float) - before

    wanted = update(exact, "float32")
    kept, nearest = (update(r, "bfloat16") @ wanted / (wanted @ wanted) for r in (loaded, exact))
    assert nearest < 0.5 and kept == pytest.approx(1, abs=0.15)


def test_grpo_s_reference_has_the_first_adapters_wherever_the_experts_are(inputs, first, continued):
    folder, trainer = RunFolder(continued.folder), continued.trainer
    job = prepare(load_config(folder.config), earlier=folder)
    grpo = prepare(config(inputs, first.folder, frozen=["layers:0"], **{"lora.tokens": [3]}))
    state = trainer.restore(folder.checkpoints, weights=job.load_weights(adapters=False))
    slots = {name: [[2, 0, 3, 1]] for name in trainer.placement().movable}
    state = trainer.rebalance(state, trainer.placement().from_json(slots))
    reference = rewound(trainer.view(state), grpo.stage.adapters(grpo.config))
    assert_same_logits(reference, first.trainer.model(first.state))


@pytest.mark.parametrize("adapters", ["continue", "merge"])
def test_dpo_keeps_its_reference_which_is_the_earlier_run(inputs, first, adapters, tmp_path):
    settings = {"objective": "dpo", "data.path": inputs / "pairs.jsonl", "init_adapters": adapters}
    job, folder = prepare(config(inputs, first.folder, **settings)), RunFolder(tmp_path)
    job.stage.save(folder, job.config, job.task.rereads_init)
    resumed = dataclasses.replace(job, stage=Stage.of(folder))
    assert_same_logits(resumed.load_weights(), first.trainer.model(first.state))


def test_a_run_on_bytes_that_fits_no_family_goes_on_from_its_best_step(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("".join(f"{n} + é = {2 * n}\n" for n in range(100)))
    common = COMMON | {"data.path": tmp_path / "text.txt", "data.holdout": 0.1, "eval_every": 1}
    model = {"d_model": 16, "d_hidden": 12, "num_layers": 1, "num_heads": 2, "num_experts": 4}
    scratch = {"model": model, "router": "sinkhorn", "optimizer.learning_rate": 3}
    earlier = train(load_config(None, common | scratch | {"steps": 4}), tmp_path / "first")
    losses = column(earlier.folder, "eval_loss")
    assert min(losses) < losses[-1]
    with pytest.warns(UserWarning, match="cannot be exported"):
        given = load_config(None, common | {"init": earlier.folder, "init_step": "best"})
        later = train(given, tmp_path / "second")
    assert rows(later.folder)[0]["initial_eval_loss"] == pytest.approx(min(losses), rel=1e-5)
    said = capsys.readouterr().err
    assert f"Start: step {np.argmin(losses) + 1} of" in said and "may be too low" not in said
    assert not RunFolder(later.folder).first_weights.exists()
    shutil.rmtree(earlier.folder)
    assert_same_logits(load(later.folder), later.trainer.model(later.state))

    assert jaxmoe("export", later.folder, tmp_path / "model") == 2
    said = capsys.readouterr().err
    assert "router Sinkhorn; " in said and "--set router=top_k" in said
    job = prepare(load_config(None, common | {"init": later.folder, "router": "top_k"}))
    assert to_settings(job.model, {})["num_experts_per_tok"] == load(later.folder).config.router.k


def test_a_packed_base_stays_packed_and_is_never_quantised_again(inputs, tmp_path):
    lora = {"rank": 2, "quantize": "nf4", "targets": ["down"]}
    earlier = train(config(inputs, inputs / "base", lora=lora, steps=1), tmp_path / "run")
    said, expected = [], load(earlier.folder)
    job = prepare(config(inputs, earlier.folder, **{"data.holdout": 0.1}), say=said.append)
    assert job.info["base"] == RunFolder(earlier.folder).read_info()["base"]
    assert any("held-out documents, so the held-out loss may be too low" in line for line in said)
    assert_same_logits(job.load_weights(), expected)
    job = prepare(config(inputs, earlier.folder, init_adapters="merge"))
    assert job.config.lora is None
    assert_same_logits(job.load_weights(), expected)
    with pytest.raises(UsageError, match="quantised already"):
        prepare(config(inputs, earlier.folder, lora={"rank": 3, "quantize": "nf4"}))


def test_data_that_only_an_earlier_stage_trained_on_is_reported(inputs, first, continued):
    saved = saved_run(continued.folder, weights=False)
    pairs = {"objective": "dpo", "data.path": inputs / "pairs.jsonl"}
    saved = dataclasses.replace(saved, config=saved.config.replace(pairs))
    holds = f"The training data of stage 1 (before {continued.folder}) holds"
    assert f"{holds} 24 of these 24 examples" in describe_overlap(saved, [inputs / "chat.jsonl"])
    later = prepare(config(inputs, first.folder, **{"data.holdout": 0.1}))
    (line,) = describe_held_out(saved, later.task.dataset)
    assert re.match(rf"{re.escape(holds)} (\d+) of the \1 held", line)


@pytest.mark.parametrize("flags", [(), ("--adapter",), ("--base",)])
def test_a_card_names_the_first_model_and_every_stage(inputs, merged, flags, tmp_path):
    assert jaxmoe("export", merged.folder, tmp_path, *flags) == 0
    card = (tmp_path / "README.md").read_text()
    assert "Fine-tuned from `base` with" in card and str(inputs.parent) not in card
    assert card.count("objective.kind = sft; step = 2; data = chat.jsonl") == 2


def test_a_card_lists_a_merged_stage_under_the_hub_model_that_it_began_with(merged):
    saved, commit = saved_run(merged.folder, weights=False), "c" * 40
    began = saved.stage.configs[0].model_copy(update={"init": "owner/name", "revision": commit})
    saved.stage.configs[0] = began
    card = dict(with_run_card(saved.source, saved).assets)["README.md"].decode()
    assert "base_model: owner/name" in card and f"`owner/name` at commit `{commit}`" in card


def test_an_adapter_is_no_init(inputs, first, tmp_path):
    assert jaxmoe("export", first.folder, tmp_path, "--adapter") == 0
    with pytest.raises(UsageError, match="Give the run that trained it, or a merged model"):
        prepare(config(inputs, tmp_path))


def test_named_keys_apply_only_to_the_data_that_has_them(inputs, continued, tmp_path):
    paths = [tmp_path / "asked.jsonl", tmp_path / "text.jsonl"]
    paths[0].write_text(json_lines([{"question": "a b", "answer": "r"}]))
    paths[1].write_text(json_lines([{"text": "a b c d " * 20}]))
    keys = {"data.prompt_key": "question", "data.answer_key": "answer"}

    def tokens(data, overrides):
        found = read_sources(inputs / "base", data, overrides=overrides).rows.values()
        return [np.asarray(next(iter(rows.batches()))["tokens"]).tolist() for rows in found]

    assert tokens(paths, keys) == tokens(paths[0], keys) + tokens(paths[1], {})
    saved = saved_run(continued.folder, weights=False)
    mixture = {"data.path": None, "data.sources": [{"path": str(path)} for path in paths]}
    saved.stage.configs[0] = saved.stage.configs[0].replace(keys | mixture)
    assert "holds 1 of these 1 documents" in describe_overlap(saved, paths[1:])
    with pytest.raises(UsageError, match="No --data has the keys question and answer"):
        tokens([paths[1], shutil.copy(paths[1], tmp_path / "more.jsonl")], keys)


def test_a_plan_for_a_run_has_its_model_and_adapters(first):
    request = read_request(first.folder, {}, devices=1)
    assert (request.model.d_model, request.config.lora.rank) == (16, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init_adapters": "continue", "lora": 3}, r"cannot train on with lora\.rank=3"),
        ({"init_step": 9}, "no checkpoint of step 9"),
        ({"router": "sinkhorn"}, "has a selection bias"),
        ({"model.mtp_layers": 1}, "trained 0"),
        ({"revision": "main"}, "no revision"),
        ({"init": "base", "init_step": 2}, "--steps sets how long"),
        ({"init": "first/checkpoints/step-00000002"}, "and the step with --step"),
    ],
)
def test_mistakes_are_refused(inputs, first, settings, message, monkeypatch):
    monkeypatch.chdir(inputs)
    with pytest.raises(UsageError, match=message):
        prepare(config(inputs, first.folder).replace(settings))


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
def test_a_run_cannot_be_its_own_init(first, flag, capsys):
    before = files(first.folder)
    assert jaxmoe("train", "--init", first.folder, "--out", first.folder, "--step", 1, flag) == 2
    assert "which this run would replace" in capsys.readouterr().err
    assert files(first.folder) == before
