"""A kill on the host. The kernel's files are written out, and a real SIGKILL must not be blamed on memory."""

import pytest
from support.runner import gradhound, write_program

from gradhound._capture.evidence import Evidence
from gradhound._capture.records import Exit, Process
from gradhound._diagnose.verdict import verdict_on
from gradhound._host_memory import kill_counts
from gradhound._launch.kills import KillWatch

GIB = 2**30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def watch_of(root, group, version):
    folder = f"sys/fs/cgroup/{'memory/' * (version == 1)}{group}"
    write(root, {
        "proc/self/cgroup": f"4:memory:/{group}\n" if version == 1 else f"0::/{group}\n",
        "proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {40 * 2**20} kB\n",
        "proc/vmstat": "oom_kill 7\n",
        "proc/1/task/1/children": "10", "proc/10/task/10/children": "11 12",
        "proc/10/smaps_rollup": f"Pss: 9 kB\nPss_Anon: {2**20} kB\nPss_Shmem: {2**20} kB\n",
        **{f"proc/{pid}/smaps_rollup": f"Pss_Anon: {2 * 2**20} kB\n" for pid in (11, 12)},
        **{f"proc/{pid}/comm": "pt_data_worker\n" for pid in (11, 12)},
        f"{folder}/{'memory.limit_in_bytes' if version == 1 else 'memory.max'}": str(8 * GIB),
        f"{folder}/memory.stat": f"{'total_rss' if version == 1 else 'anon'} {7 * GIB}\nfile {GIB}\n",
    })  # fmt: skip
    watch = KillWatch(1, kill_counts(root), root)
    watch.read()

    def kill(at_limit):
        counts = {"memory.oom_control": "oom_kill 1\n", "memory.failcnt": f"{at_limit:d}\n"}
        write(root / folder, counts if version == 1 else {"memory.events": f"oom {at_limit:d}\noom_kill 1\n"})

    return watch, kill


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("group", "at_limit", "by"),
    [("docker/abc", True, "cgroup"), ("slurmstepd.scope/job_7", True, "slurm"), ("docker/abc", False, "kernel")],
)
def test_who_killed_it(version, group, at_limit, by, tmp_path):
    watch, kill = watch_of(tmp_path, group, version)
    assert (watch.explain(-9).by, watch.explain(1)) == ("unknown", None)
    kill(at_limit)
    assert [watch.explain(status).by for status in (-9, 137, 1)] == [by] * 3
    assert watch.explain(0) is None


def test_the_finding_says_how_close_it_was_and_what_held_it(tmp_path):
    watch, kill = watch_of(tmp_path, "slurm/job_7", 2)
    kill(True)
    evidence = Evidence()
    for record in (Process("", 10, "/run"), Exit("", -9), watch.explain(-9)):
        evidence.add(record)
    [finding] = verdict_on([evidence]).findings()
    assert "SLURM" in finding.summary and "`num_workers`" in finding.advice and "--mem" in finding.advice
    assert [each.strip() for each in finding.evidence] == [
        "2.0 GiB  a DataLoader worker (pid 11)",
        "2.0 GiB  a DataLoader worker (pid 12)",
        "1.0 GiB  the main process (pid 10)",
        "1.0 GiB  shared memory",
        "7.0 GiB  in all, of 8.0 GiB, 0 seconds before the end",
    ]


def test_a_real_workers_name_is_known_and_a_plain_kill_is_unknown(tmp_path):
    source = """
    import os, pathlib
    name = lambda _: pathlib.Path("/proc/self/comm").read_text()
    print(next(iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=name))), end="", flush=True)
    os.kill(os.getpid(), 9)
    """
    result = gradhound(write_program(tmp_path, source), "run", "train.py")
    assert (result.status, result.stdout, result.findings) == (-9, "pt_data_worker\n", [])
    assert "Who killed it is unknown" in result.stderr
