"""The demo, from the checkout and from installations outside it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.helpers import rampguard

CHECKOUT = Path(__file__).resolve().parent.parent


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_tells_the_story(output):
    text = " ".join(output.split())  # lines wrap
    assert sorted(re.findall(r"\b(ABORT|HOLD) ([\w-]+) after [\d,]+ units", text)) == [
        ("ABORT", "new-checkout"),
        ("HOLD", "lazy-images"),
    ]
    assert re.search(r"ABORT new-checkout after [\d,]+ units: treatment lowers (conversion|revenue)", text)
    assert re.search(r"HOLD lazy-images after [\d,]+ units: Sample ratio mismatch", text)
    assert "signature valid: flag switched off" in text
    for outcome in ("new-checkout aborted", "lazy-images held", "search-ranking running"):
        assert outcome in text


def test_the_demo_aborts_the_harm_and_its_webhook_spares_most_visitors(tmp_path):
    result = rampguard("demo", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert_tells_the_story(result.stdout)
    assert "\x1b" not in result.stdout
    assert not list(tmp_path.iterdir())

    def count(pattern):
        return int(re.search(pattern, " ".join(result.stdout.split()))[1].replace(",", ""))

    harmed = count(r"([\d,]+) visitors ever saw the treatment")
    assert harmed == count(r"new-checkout aborted .*? treatment ([\d,]+)")
    assert 0 < harmed < count(r"search-ranking running .*? treatment ([\d,]+)") / 2


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """One place for both installations: compiled kernels are cached by path, so only the first compiles."""
    return tmp_path_factory.mktemp("outside")


def built_wheel(folder):
    run(find_uv_bin(), "build", "--wheel", "--python", sys.executable, "--out-dir", folder, CHECKOUT)
    [wheel] = folder.glob("*.whl")
    return wheel


def git_url(_):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this copy of the source is not a git repository")
    return f"git+{CHECKOUT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=CHECKOUT).strip()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_the_demo_runs_from_a_fresh_installation(source, outside, tmp_path):
    uv, programs = find_uv_bin(), outside / "venv" / "bin"
    run(uv, "venv", "--clear", "--python", sys.executable, programs.parent, cwd=outside)
    run(uv, "pip", "install", "--python", programs / "python", source(tmp_path), cwd=outside)

    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": environment | {"NUMBA_CACHE_DIR": str(outside / "cache")}}
    assert_tells_the_story(run(programs / "rampguard", "demo", **options))
    # The demo imports neither Faust nor Redis, so it would not show that they are missing or clash.
    imported = run(programs / "python", "-c", "import rampguard.serve as serve; print(serve.__file__)", **options)
    assert Path(imported.strip()).is_relative_to(outside)
