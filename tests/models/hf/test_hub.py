"""Models from the hub: revisions, what is fetched, the cache, and what is refused."""

import io
import os
import shutil
import sys

import numpy as np
import pytest
from huggingface_hub import constants

from jaxmoe.errors import RunError, UsageError
from jaxmoe.experiments.config import load_config, parse_override
from jaxmoe.experiments.plan.request import read_request
from jaxmoe.models import from_hf, read_config, read_source, to_hf
from jaxmoe.models.hf import files
from tests.models.checkpoints import edit_settings
from tests.models.hf.mock_hub import NAME, serving
from tests.models.tiny import random_model, weights


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """Save an old, sharded release, and a new one with a different width."""
    old, new = (tmp_path_factory.mktemp(name) for name in ("old", "new"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "SHARD_BYTES", 8000)
        to_hf(random_model(num_layers=1), old)
    to_hf(random_model(num_layers=1, d_hidden=8), new)
    for name in ("consolidated.safetensors", "LICENSE", "merges.txt", "chat_template.jinja"):
        (old / name).write_text(f"the old {name}")
    return old, new


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "cache") as server:
        yield server


def test_a_push_during_a_load_changes_nothing(hub, releases):
    old, new = releases
    commit = hub.push(old)
    hub.on_download = lambda: hub.push(new)
    model = from_hf(NAME)
    np.testing.assert_equal(weights(model), weights(from_hf(old)))
    assert model.source.commit == commit
    assert model.source.assets == read_source(old).assets
    assert sorted(hub.sent) == sorted(set(os.listdir(old)) - {"consolidated.safetensors"})
    assert read_config(NAME) == read_config(new)


def test_a_local_folder_named_as_the_owner_hides_no_model(hub, releases, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs(f"{NAME}-2")
    hub.push(releases[1])
    assert read_config(NAME) == read_config(releases[1])
    with pytest.raises(UsageError, match=f"no such model.* Did you mean the folder {NAME}-2"):
        read_config(f"{NAME}-3")


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, releases, tmp_path):
    old, new = releases
    commit, latest = hub.push(old, "refs/pr/1"), hub.push(new)
    for revision, expected in ((None, latest), ("refs/pr/1", commit), (commit, commit)):
        assert read_source(NAME, revision=revision).commit == expected
    source = from_hf(NAME, revision=commit).source
    source.save(tmp_path / "source")
    assert read_source(tmp_path / "source") == source
    assert parse_override("revision=1234e56") == ("revision", "1234e56")


def test_one_file_of_weights_comes_before_a_stale_index(hub, releases, tmp_path):
    old, new = releases
    shutil.copy(old / files.INDEX, stale := shutil.copytree(new, tmp_path / "stale"))
    hub.push(stale)
    with pytest.warns(UserWarning, match="has both"):
        assert read_source(NAME).config == read_config(new)


def test_a_plan_fetches_only_the_config(hub, releases, tmp_path):
    old, new = releases
    hub.push(old, "v1"), hub.push(new)
    request = read_request(NAME, {"revision": "v1"}, devices=8)
    local = read_request(old, {}, devices=8)
    assert hub.sent == ["config.json"]
    assert next((tmp_path / "cache").rglob("config.json")).parent.name == hub.refs["v1"]
    assert request.settings == local.settings | {"init": NAME, "revision": "v1"}
    with pytest.raises(UsageError, match="no config file"):
        read_request("configs/typo.toml", {}, devices=8)


@pytest.mark.parametrize("cut", ["offline", "down"])
def test_the_cache_serves_without_the_hub(cut, hub, releases, monkeypatch, tmp_path):
    old, new = releases
    hub.push(old), hub.push(new, "v2")
    source = read_source(NAME)
    read_config(NAME, revision="v2")
    hub.down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cut == "offline")
    assert from_hf(NAME).source == read_source(NAME, revision=source.commit) == source
    kind, fix = (UsageError, "Unset HF_HUB_OFFLINE") if cut == "offline" else (RunError, "connect")
    with pytest.raises(kind, match=f"owner/other is not a folder.*{fix}"):
        from_hf("owner/other")
    if cut == "offline":
        with pytest.raises(
            UsageError, match=r"not complete in the cache|has no model\.safetensors"
        ):
            from_hf(NAME, revision="v2")
        # transformers fetches neither.
        for name in ("LICENSE", "merges.txt"):
            next((tmp_path / "cache").rglob(name)).unlink()
        with pytest.warns(UserWarning, match="may lack the model's card, licence and vocabulary"):
            assert read_source(NAME).commit == source.commit


def test_a_hub_that_never_answers_is_waited_for_once(hub, releases, monkeypatch):
    hub.push(releases[0])
    source = read_source(NAME)
    hub.silent = True
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    monkeypatch.setattr("jaxmoe.models.hf.repository._silent_until", {})
    with pytest.warns(UserWarning, match="did not answer in 0.3 s"):
        assert read_source(NAME) == read_source(NAME, revision=source.commit) == source
    assert hub.unanswered <= 1
    with pytest.raises(RunError, match=r"owner/other is not a folder.*did not answer"):
        read_source("owner/other")
    hub.silent = False
    latest = hub.push(releases[1], "v2")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    assert read_source(NAME, revision="v2").commit == latest


def test_a_refusal_says_what_to_do(hub, releases, tmp_path):
    old, _ = releases
    hub.push(old)
    for name, revision, message in [
        ("owner/typo", None, "owner/typo is not a folder, and the .* hub has no such model"),
        (NAME, "v9", "owner/model has no revision 'v9'"),
        (NAME, "0" * 40, "owner/model has no revision '0000"),
        (NAME, "../main", "must name a branch, a tag or a commit"),
        (NAME, "", "must name a branch"),
        (old, "main", "is on the disk, so it has no revision 'main'"),
        ("my models/typo", None, "There is no folder"),
    ]:
        with pytest.raises(UsageError, match=message):
            from_hf(name, revision=revision)
    with pytest.raises(UsageError, match="revision needs init"):
        load_config(None, {"revision": "main"})
    hub.gated = True
    with pytest.raises(UsageError, match=r"owner/model is gated\. Ask for access at .*HF_TOKEN"):
        from_hf(NAME)
    hub.gated = False
    edit_settings(
        shutil.copytree(old, tmp_path / "awq"), quantization_config={"quant_method": "awq"}
    )
    hub.push(tmp_path / "awq")
    hub.sent.clear()
    with pytest.raises(UsageError, match="quant_method='awq' is not supported"):
        from_hf(NAME)
    assert hub.sent == ["config.json"]


@pytest.mark.parametrize(("terminal", "seconds"), [(True, 0), (True, 3600), (False, 0)])
def test_a_long_load_shows_its_progress_on_a_terminal(terminal, seconds, releases, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr("jaxmoe.utils.progress.BAR_SECONDS", seconds)
    stream.isatty = lambda: terminal
    from_hf(releases[0])
    assert ("Loading weights" in stream.getvalue()) == (terminal and not seconds)
