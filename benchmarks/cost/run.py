"""What watching costs, beside memray and `detect_anomaly`. docs/measurements.md has the method and the results.

python benchmarks/cost/run.py [steps] [programs] [start-up] [pause] [memory] [long-job] [--tools gradhound memray]
"""

import argparse
import compileall
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WORKLOAD = str(Path(__file__).resolve().with_name("workload.py"))
PROGRAMS = Path(__file__).resolve().with_name("programs")
LONG_JOB = Path(__file__).resolve().with_name("long_job.py")
TOOLS = ["plain", "gradhound", "numerics", "memray", "detect_anomaly"]
TURN_SECONDS = 0.1
# With two cores or more, importing torch starts a thread, after which glibc's locks cost about 1% of a small model's
# step. Held to one core it starts none, and the plain run would be faster than any user's.
A_THREAD = "import threading; threading.Thread().start()"
ONE_STEP = """
import importlib.machinery, time
run_module = importlib.machinery.SourceFileLoader.exec_module
def timed(loader, module):
    began = time.perf_counter()
    run_module(loader, module)
    if module.__name__ == "torch": print(time.perf_counter() - began)
importlib.machinery.SourceFileLoader.exec_module = timed
import torch
torch.ones(1, requires_grad=True).sum().backward()
"""


def start(tool, folder, *arguments, script=WORKLOAD, core=None):
    prefix = {
        "gradhound": ["-m", "gradhound", "run", "-o", tempfile.mkdtemp(dir=folder)],
        "numerics": ["-m", "gradhound", "run", "--numerics", "-o", tempfile.mkdtemp(dir=folder)],
        "memray": ["-m", "memray", "run", "--quiet", "--force", "-o", os.path.join(folder, "memray.bin")],
    }
    command = [sys.executable, *prefix.get(tool, []), script, *map(str, arguments)]
    command += ["--anomaly"] * (tool == "detect_anomaly")
    pin = None if core is None else lambda: os.sched_setaffinity(0, {core})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(command, text=True, preexec_fn=pin, env={**os.environ, "PYTHONPATH": path}, **pipes)


def figures(process, already_read=""):
    output, errors = process.communicate()
    if process.returncode:
        raise SystemExit(errors)
    return json.loads(already_read + output)


def compare_with_plain(tool, workload, seconds, step, folder, options):
    """The plain run's step, and the ratios to it of the whole loop and of what follows its first tenth.

    The two take turns on one core, so that both meet the same changes in the machine's speed.
    """
    arguments = [workload, round(seconds / step), "--turn", max(1, round(TURN_SECONDS / step))]
    pair = [start(each, folder, *arguments, "--device", options.device, core=options.core) for each in ("plain", tool)]
    lines = [process.stdout.readline() for process in pair]
    while lines == ["ready\n"] * 2:
        for index, process in enumerate(pair):
            print(file=process.stdin, flush=True)
            lines[index] = process.stdout.readline()
    plain, other = (figures(process, line) for process, line in zip(pair, lines, strict=True))
    return plain["step"], (other["seconds"] / plain["seconds"], other["step"] / plain["step"])


def spread(values, digits):
    low, middle, high = (f"{each:.{digits}f}" for each in (min(values), statistics.median(values), max(values)))
    return f"{middle} ({low} to {high})"


def steps(options, folder):
    tools = options.tools
    print(f"| workload | ms a step | {' | '.join(tools)} |")
    for workload in options.workloads:
        trial = 20 if workload == "transformer" else 1000
        # One disturbed trial would make every run too short, so each plain run corrects the estimate.
        arguments = [workload, trial, "--device", options.device]
        timings = [figures(start("plain", folder, *arguments))["step"] for _ in range(3)]
        ratios = {tool: [] for tool in tools}
        for _ in range(options.rounds):
            for tool in tools:
                # The other two cost the same at every step, so a shorter run tells as much.
                seconds = options.seconds if tool in TOOLS[:3] else options.seconds / 6
                step, both = compare_with_plain(tool, workload, seconds, statistics.median(timings), folder, options)
                timings.append(step)
                ratios[tool].append(both)
        for part, name in enumerate([workload, f"{workload}, after the first tenth"]):
            cells = [spread([each[part] for each in ratios[tool]], 3) for tool in tools]
            print(f"| {name} | {statistics.median(timings) * 1000:.1f} | {' | '.join(cells)} |", flush=True)


def side_by_side(script, argument, tools, folder, core):
    """Whole scripts cannot take turns, so all share one core and the system alternates between them.

    Returns each one's standard error, the plain run's first."""
    runs = [start(tool, folder, argument, script=script, core=core) for tool in ("plain", *tools)]
    with ThreadPoolExecutor() as pool:
        results, texts = zip(*pool.map(subprocess.Popen.communicate, runs), strict=True)
    if any(run.returncode for run in runs) or len({result.split()[-1] for result in results}) > 1:
        raise SystemExit("\n".join([f"{script.name} failed, or its result changed:", *texts]))
    return texts


def figure(name, text):
    return float(re.findall(rf"{name} ([\d.]+)", text)[-1])


def verdict(text):
    return "".join(re.findall("gradhound: (.*) in ", text)[-1:])


def programs(options, folder):
    tools = [tool for tool in options.tools if tool in ("gradhound", "numerics", "memray")]
    print(f"| program | plain, s | {' | '.join(tools)} | report |")
    rows = []
    for script in sorted(PROGRAMS.glob("*.py")):
        if script.stem in (options.programs or [script.stem]):
            texts = side_by_side(script, 2 * options.longer, tools, folder, options.core)
            plain, *others = (figure("seconds", text) for text in texts)
            rows.append([each / plain for each in others])
            cells = " | ".join(f"{each:.3f}" for each in rows[-1])
            print(f"| {script.stem} | {plain:.0f} | {cells} | {verdict(texts[1])} |", flush=True)
    for name, summary in (("median", statistics.median), ("worst", max)):
        print(f"| {name} | | {' | '.join(f'{summary(column):.3f}' for column in zip(*rows, strict=True))} | |")


def long_job(options, folder):
    plain, watched = side_by_side(LONG_JOB, options.epochs, ["gradhound"], folder, options.core)
    seconds = [figure("seconds", text) for text in (plain, watched)]
    print(f"plain {seconds[0]:.0f} s, watched {seconds[1] / seconds[0]:.4f} of that; {verdict(watched)}")
    levels = zip(*(re.findall(r"resident (\d+)", text) for text in (plain, watched)), strict=True)
    print("added MB after each epoch:", *(f"{(int(ours) - int(theirs)) / 1e6:.1f}" for theirs, ours in levels))
    print(f"capture {capture_megabytes(folder):.2f} MB")


def capture_megabytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*.capture")) / 1e6


def start_up(options, folder):
    """Loading torch varies by more than we add, so the time in its own files is taken off both sides."""
    Path(script := os.path.join(folder, "one_step.py")).write_text(ONE_STEP)

    def elapsed(tool):
        began = time.perf_counter()
        in_torch = figures(start(tool, folder, script=script))
        return time.perf_counter() - began - in_torch

    added = [elapsed("gradhound") - elapsed("plain") for _ in range(5 * options.rounds)]
    print(f"added start-up and exit: {spread(added, 2)} s", flush=True)


def pause(options, folder):
    for objects in (1_000_000, 10_000_000):
        for workload in ("mlp", "leak", "cycle"):
            plain, *watched = (
                figures(start(tool, folder, workload, 300, "--objects", objects))["longest"]
                for tool in ["plain", *["gradhound"] * options.rounds]
            )
            print(
                f"longest step of {workload}, {objects:,} objects: {spread(watched, 2)} s; plain {plain:.2f}",
                flush=True,
            )


def memory(options, folder):
    runs = [start(tool, folder, "tiny", 1_000_000) for tool in ("plain", "gradhound")]
    plain, watched = (figures(run)["resident"] for run in runs)
    early, late = ((ours - theirs) / 1e6 for ours, theirs in zip(watched, plain, strict=True))
    capture = capture_megabytes(folder)
    print(f"added memory: {early:.1f} MB at step 100,000, {late:.1f} MB at 1,000,000; capture {capture:.2f} MB")


def main():
    parts = {"steps": steps, "programs": programs, "start-up": start_up, "pause": pause, "memory": memory}
    usual, parts = list(parts), {**parts, "long-job": long_job}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", default=["transformer", "mlp", "agent", "leak", "replay"])
    parser.add_argument("--programs", nargs="+", help="names in programs/; by default all")
    parser.add_argument("--longer", type=float, default=1, help="multiplies the length of each of the programs")
    parser.add_argument("--epochs", type=int, default=35, help="of the long job")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--core", type=int, default=min(os.sched_getaffinity(0)))
    parser.add_argument("--device", default="cpu", help="for `steps`")
    options = parser.parse_args()
    options.tools = [tool for tool in options.tools if tool != "memray" or importlib.util.find_spec("memray")]
    # As installing does: an editable install may have no bytecode.
    compileall.compile_dir(Path(importlib.util.find_spec("gradhound").origin).parent, quiet=1)
    for part in options.parts or usual:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "sitecustomize.py").write_text(A_THREAD)
            parts[part](options, folder)


if __name__ == "__main__":
    main()
