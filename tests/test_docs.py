import re
import shutil
from pathlib import Path

import pytest
from support.runner import gradhound

from gradhound._diagnose.kinds import KINDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUESTIONS = ["docs/growth.md", "docs/backward.md", "docs/fit.md", "docs/numerics.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def words(text):
    """Without the figures that vary from run to run."""
    return re.sub(
        r"\b[\d.,e-]+ (?=[KM]iB|graph nodes|steps chained|s before|s after|of their)", "", " ".join(text.split())
    )


def first_output(page):
    command, *shown = blocks(ROOT / page, "console")[0].splitlines()
    return command.removeprefix("$ "), "\n".join(shown)


@pytest.mark.parametrize("page", ["README.md", *QUESTIONS])
def test_a_page_opens_with_real_output(page, zygote, tmp_path):
    command, shown = first_output(page)
    _, verb, *options, script = command.split()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    if verb == "run":
        real = zygote.run(tmp_path, script=script, **{each.lstrip("-"): True for each in options}).text
    else:
        result = gradhound(tmp_path, verb, *options, script)
        real = result.stdout + result.stderr
    for paragraph in shown.split("\n\n"):
        assert paragraph.startswith("[") or words(paragraph) in words(real), real


def test_the_readme_gives_each_question_its_pages_command():
    rows = re.findall(r"\| \[[^]]+\?\]\((.+?)\) \| `(.+?)` \|", (ROOT / "README.md").read_text())
    assert rows == [(page, first_output(page)[0]) for page in QUESTIONS]


@pytest.mark.parametrize(
    "source",
    [e for page in ("usage.md", "bounded-patches.md") for e in blocks(ROOT / "docs" / page, "python") if "import" in e],
)
def test_the_api_examples_run(source, zygote, tmp_path):
    (tmp_path / "train.py").write_text(source)
    result = zygote.run(tmp_path, watched=False)
    assert result.status == 0, result.stderr


def test_the_table_of_kinds_matches_explain():
    page = (ROOT / "docs" / "findings.md").read_text()
    assert [kind for kind, each in KINDS.items() if f"| `{kind}` | {each.guide.mistake} |" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
