import pytest

from data_pipelines import progress
from vlp.cli import main


@pytest.mark.parametrize(
    ("command", "description"),
    [
        ("inspect DATA", "Inspecting"),
        ("filter DATA OUT --unique", "Hashing"),
        ("eval MODEL classification DATA", "Embedding images"),
    ],
)
def test_progress_counts_samples_and_not_batches(command, description, tiny_run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", -1)
    values = {"DATA": "scenes:classes:70", "OUT": str(tmp_path / "out"), "MODEL": str(tiny_run)}
    with pytest.raises(SystemExit):
        main([values.get(word, word) for word in command.split()])
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith(f"{description}:")]
    assert lines == [f"{description}: 64 of 70", f"{description}: 70 of 70"]
