"""The commands on a data set from the hub."""

import json
import shutil

import pytest

from jaxmoe.cli import main
from jaxmoe.experiments.folder import RunFolder
from tests.data.corpora import write
from tests.models.hf.mock_hub import NAME, serving


@pytest.mark.slow
def test_a_run_resumes_on_its_commit_after_the_hub_changes(
    tiny, unbroken, compiled, command, tmp_path, capsys
):
    def losses(folder):
        return [row["loss"] for row in RunFolder(folder).read_metrics()]

    text = (tiny.parent / "text.txt").read_text("utf-8")
    with serving(tmp_path / "cache") as hub:
        hub.is_dataset = True
        commit = hub.push(write(tmp_path, "v1/text.txt", text).parent)
        given = tiny, "--data", NAME, "--out", "run"
        assert command(*given, "--steps", 2)[0] == 0
        latest = hub.push(write(tmp_path, "v2/text.txt", text[:600]).parent)
        shutil.rmtree(tmp_path / "cache")
        status, said = command(*given, "--steps", 4, "--resume")
        assert status == 0 and f"{commit}, as when the run began" in said
        status, said = command("--out", "run", "--resume", "--data", f"{NAME}@{latest}")
        assert status == 2 and "Cannot resume" in said
        assert command("--out", "run", "--steps", 6, "--resume")[0] == 0
        assert losses(tmp_path / "run") == losses(unbroken[0].folder)

        results = []
        for data in (NAME, "v2"):
            with pytest.raises(SystemExit, match="0"):
                main(["eval", "run", "--data", data, "--json", "--mesh", "1x1"])
            result = json.loads(capsys.readouterr().out)
            results.append((result["loss"], result["tokens"]))
        assert results[0] == results[1]
