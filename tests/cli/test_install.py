"""The package installs from a wheel and from a git URL, and runs every command outside the checkout."""

import re
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

from support.runner import python, write_program

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--ignore-installed"]
LEAK = """
model, history = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 1)), []
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(20):
    loss = model(torch.randn(256, 64)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    history.append(loss)
"""
# In this order, each with its exit status and a part of its output.
COMMANDS = [
    ("--version", 0, "gradhound "),
    ("explain retained-graph", 0, "detach"),
    ("check train.py", 1, "train.py:10"),
    ("run --numerics -o before --html page.html train.py", 0, "warning[retained-graph]"),
    ("report before", 0, "--> train.py:10"),
    ("fix --write --steps 20 train.py", 0, "+    history.append(loss.detach())"),
    ("run --require-watch -o after train.py", 0, "no findings"),
    ("compare before after", 0, "gone"),
    ("estimate --budget 1GiB train.py", 0, "It fits"),
    ("fit --budget 1GiB train.py", 0, "fits"),
]


def install(requirement, environment):
    """Into a new environment, which finds torch and our dependencies in this one. Returns its site-packages."""
    venv.create(environment, symlinks=True)
    [site] = environment.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    result = python(environment, "-m", "pip", "--python", environment, "install", *OFFLINE, requirement)
    assert result.status == 0, result.stderr
    return site


def contents(site):
    files = [site / "gradhound.pth", *(site / "gradhound").rglob("*.*")]
    return {file.relative_to(site): file.read_bytes() for file in files}


def test_both_ways_install_the_same_files_and_every_command_runs(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
    assert python(project, "-m", "build", "--no-isolation").status == 0
    [wheel] = (project / "dist").glob("*.whl")
    site = install(wheel, tmp_path / "from-wheel")
    assert contents(install(f"git+{project.as_uri()}", tmp_path / "from-git")) == contents(site)
    assert (site / "gradhound" / "py.typed").exists()
    shutil.rmtree(project)

    work = write_program(tmp_path / "work", LEAK)

    def run(program, *arguments):
        command = [tmp_path / "from-wheel" / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=work, capture_output=True, text=True, timeout=240, input="")
        return done.returncode, done.stdout + done.stderr

    assert run("python", "-c", "import gradhound; print(gradhound.__file__)")[1].startswith(str(site))
    offered = re.findall(r"^ {4}([a-z]+) ", run("gradhound", "--help")[1], re.MULTILINE)
    assert set(offered) == {command.split()[0] for command, _, _ in COMMANDS[1:]}
    for command, status, shown in COMMANDS:
        real_status, output = run("gradhound", *command.split())
        assert real_status == status and shown in output, (command, output)
    assert "history" in (work / "page.html").read_text()
