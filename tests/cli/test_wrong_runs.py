"""What the commands say of a run that failed, and of a folder that is not the run meant."""

import pytest

from jaxmoe import UsageError
from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.run import train
from jaxmoe.experiments.run.job import prepare
from jaxmoe.experiments.tasks.language_model import LanguageModel
from jaxmoe.experiments.trained.export import export_run
from jaxmoe.experiments.trained.loading import command_mesh
from tests.data.corpora import conversation, json_lines
from tests.models.tiny import jaxmoe


@pytest.fixture
def refusal(command, capsys, monkeypatch):
    """Run a command offline in an empty folder, and give its error."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def call(line):
        assert jaxmoe(*line.split()) == 2
        return capsys.readouterr().err

    return call


@pytest.mark.slow
def test_a_failed_run_never_passes_for_a_good_one(unbroken, tiny, compiled, tmp_path, monkeypatch):
    def rising(self, trainer, state):
        return {"eval_loss": 2.0 + int(state.step)}

    monkeypatch.setattr(LanguageModel, "evaluate", rising)
    stage = load_config(tiny, {"model": None, "init": unbroken[0].folder, "steps": 12})
    stage = stage.replace({"router.balance": "global"})  # as the shared trainer has
    given = stage.replace({"eval_every": 5, "early_stopping_patience": 1})
    for resume in (False, True):
        with pytest.raises(UsageError, match=r"Step 10 is saved .* step 5, the least bad at 7\.0"):
            train(given, tmp_path, resume=resume, cpu_devices=4)

    teacher = {"objective": "distill", "objective.teacher": str(tmp_path)}
    for use in (
        lambda say: prepare(stage.replace({"init": tmp_path}), cpu_devices=4, say=say),
        lambda say: prepare(stage.replace(teacher), cpu_devices=4, say=say),
        lambda say: command_mesh(tmp_path, None, None, None, None, say),  # as `prune` starts
        lambda say: export_run(tmp_path, tmp_path / "model", say=say),
    ):
        said = []
        use(said.append)
        assert f"Up to step 5, the held-out score of {tmp_path} never beat" in "".join(said)
        assert f"{tmp_path}, which has its best" not in "".join(said)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:data.seq_len = 32 is above")
def test_the_advice_for_conversations_works_for_a_run_on_bytes(unbroken, tmp_path):
    run, model, data = unbroken[0].folder, tmp_path / "model", tmp_path / "chat.jsonl"
    data.write_text(json_lines(conversation(f"{n}?", f"{n}!") for n in range(40)))
    given = load_config(None, {"init": run, "data.path": data, "data.seq_len": 32, "mesh": "1x1"})
    with pytest.raises(UsageError, match=r"no chat template.*jaxmoe export.*data\.tokenizer"):
        prepare(given)
    export_run(run, model)
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    prompt = "{% if add_generation_prompt %}assistant: {% endif %}"
    (model / "chat_template.jinja").write_text(turns + prompt)
    for keys in ({"init": model}, {"init": None, "data.tokenizer": model, "data.batch_size": 1}):
        assert prepare(given.replace(keys)).info["data"]["answer_end_id"] == 255


@pytest.mark.parametrize(
    "line",
    [
        "export grid out",
        "eval grid --data text.txt --step best",
        "experts grid --data text.txt",
        "prune grid out --data text.txt --experts 2",
        "generate grid text",
        "plan grid",
        "train --init grid --step best",
        "train --init grid --check",
        "train --resume --out grid",
        "train --resume --out grid --check",
        "train --set objective=distill --set objective.teacher=grid",
    ],
)
def test_a_sweep_s_folder_is_recognised(refusal, line, tmp_path):
    (tmp_path / "grid").mkdir()
    (tmp_path / "grid" / "sweep.json").write_text("{}")
    assert "grid is a sweep's folder" in refusal(line)


@pytest.mark.parametrize(
    "line",
    ["train --init r/ess", "train --init r/ess --step 2", "generate ./r/ess a", "export r/ess out"],
)
def test_a_mistyped_folder_is_answered_with_the_near_one(refusal, line, tmp_path):
    (tmp_path / "r" / "es").mkdir(parents=True)
    assert "Did you mean the folder r/es?" in refusal(line)


def test_a_step_is_a_number_or_best(refusal):
    assert "number or best, not 'last'" in refusal("export run out --step last")
