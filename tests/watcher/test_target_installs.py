"""What `pip install --target` put in a folder is a library, and the user's files beside it are still the user's."""

import os
import zipfile

import pytest
from support.runner import gradhound, python

from gradhound._edits.source_file import is_installed

METER = """\
class Meter:
    def __init__(self): self.values = []
    def update(self, value):
        self.values.append(value)  # stores
"""
TRAIN = """\
import torch
from {module} import Meter
def main():
    model, meter = torch.nn.Linear(8, 8), Meter()
    for _ in range(20):
        loss = model(torch.randn(4, 8)).exp().sum()
        meter.update(loss)  # calls
        loss.backward()
"""
WHEEL = {
    "metering/__init__.py": METER,
    "metering/train.py": TRAIN.format(module="metering"),
    "metering-1.2.dist-info/METADATA": "Metadata-Version: 2.1\nName: metering\nVersion: 1.2\n",
    "metering-1.2.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "metering-1.2.dist-info/entry_points.txt": "[console_scripts]\nmeter-train = metering.train:main\n",
    "metering-1.2.dist-info/RECORD": "",
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster [1]")
    with zipfile.ZipFile(wheel := folder / "metering-1.2-py3-none-any.whl", "w") as archive:
        for name, text in WHEEL.items():
            archive.writestr(name, text)
    result = python(folder, "-m", "pip", "install", "--no-index", "--target", folder / "deps [2]", wheel)
    assert result.status == 0, result.stderr
    (folder / "deps [2]" / "mine.py").write_text(METER)
    return folder / "deps [2]"


@pytest.mark.parametrize(
    ("module", "library", "cause"), [("metering", "metering 1.2", "# calls"), ("mine", None, "# stores")]
)
@pytest.mark.parametrize("is_relative", [False, True], ids=["absolute", "relative"])
def test_the_line_to_change_is_in_the_users_file(module, library, cause, is_relative, target, watch, tmp_path):
    entry = os.path.relpath(target, tmp_path) if is_relative else str(target)
    result = watch(f"import sys; sys.path.append({entry!r})\n{TRAIN.format(module=module)}main()")
    [finding] = result.alarms
    assert finding["library"] == library and result.source(finding["cause"]).endswith(cause), result.text


def test_a_program_that_is_itself_installed_there_is_the_users(target, tmp_path):
    result = gradhound(tmp_path, "run", target / "bin" / "meter-train", env={"PYTHONPATH": str(target)})
    [finding] = result.alarms
    assert finding["library"] is None and result.source(finding["cause"]).endswith("# stores"), result.stderr


def test_only_the_users_file_may_be_edited(target):
    assert is_installed(target / "metering" / "__init__.py") and not is_installed(target / "mine.py")
