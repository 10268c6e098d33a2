"""How many of the test cases that a local edit can cure `gradhound fix` patches. docs/fix.md has the result.

python benchmarks/fix_cases.py [NAME...]
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def result_of(script, folder):
    """Every case prints a number last."""
    run = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, check=False)
    return math.nan if run.returncode else float(run.stdout.split()[-1])


def outcome(case, folder):
    shutil.copytree(case, folder, dirs_exist_ok=True)
    if case.parent.name == "core":
        shutil.copy(ROOT / "examples" / f"{case.name.replace('-', '_')}.py", Path(folder, "bad.py"))
    command = [sys.executable, "-m", "gradhound", "fix", "--write", "--yes", "bad.py"]
    if not subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout:
        return "no patch"
    is_right = math.isclose(result_of("bad.py", folder), result_of("good.py", folder), rel_tol=1e-4, abs_tol=2e-6)
    return "patched" if is_right else "wrong patch"


def main():
    outcomes = Counter()
    for file in sorted(ROOT.glob("tests/cases/*/*/case.json")):
        name = file.parent.name
        if json.loads(file.read_text()).get("mechanical") and name in (sys.argv[1:] or [name]):
            with tempfile.TemporaryDirectory() as folder:
                outcomes[found := outcome(file.parent, folder)] += 1
            print(f"{name}: {found}", flush=True)
    print(", ".join(f"{count} {what}" for what, count in outcomes.items()))


if __name__ == "__main__":
    main()
