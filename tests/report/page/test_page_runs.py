"""The pages of real runs, in a browser."""

import json
import re
import shutil
from pathlib import Path

import page_programs as programs
import pytest
from page_support import (
    MIB,
    assert_fits_a_narrow_window,
    assert_has_no_source,
    assert_peak_adds_up,
    page_of,
    peak_rows,
    size_in,
    text,
    texts,
)
from support.runner import gradhound, write_program

TESTS = Path(__file__).parents[2]
FIRST = "#finding-1"


@pytest.fixture
def checked(visit, tmp_path):
    """Opens the page of the run in `tmp_path`, after the checks that hold for every run, with and without source."""

    def open_page(program, html=None):
        tab, shared = visit(html or page_of(tmp_path, tmp_path)), page_of(tmp_path, tmp_path, "--no-source")
        assert_peak_adds_up(tab)
        assert_fits_a_narrow_window(tab)
        assert_has_no_source(shared, tmp_path / program)
        bare = visit(shared)
        for selector in ("h1", ".tally", ".kind", ".pill", ".figure", ".gutter", ".link", ".legend", ".size"):
            assert texts(bare, selector) == texts(tab, selector), selector
        return tab

    return open_page


@pytest.fixture
def example(zygote, checked, tmp_path):
    def open_page(name):
        shutil.copy(TESTS.parent / "examples" / name, tmp_path)
        findings = zygote.run(tmp_path, script=name).findings
        tab = checked(name)
        assert texts(tab, ".kind") == [each["kind"] for each in findings]
        assert texts(tab, ".place > code:first-child") == [f"{name}:{each['cause']['line']}" for each in findings]
        return tab

    return open_page


def marked_link(tab):
    """What is said of it, and the hop that it leads to."""
    return text(tab, f"{FIRST} .marked .link"), text(tab, f"{FIRST} .marked code")


def tagged(tab, tag):
    return texts(tab, f"{FIRST} .band li:has(.tag:text-is('{tag}')) code")


def test_a_chained_graph(example):
    tab, line = example("meta_domain_generalization.py"), "setattr(m, n, getattr(m, n) - lr * g)"
    assert text(tab, "h1").startswith("Memory on cpu grows by")
    assert text(tab, f"{FIRST} .cause > div > code") == line
    assert texts(tab, f"{FIRST} .hop code") == ["trainer", ".twin", ".trunk", "[0]", ".weight", ".grad_fn"]
    assert texts(tab, f"{FIRST} .hop small")[:3] == ["Trainer", "Searcher", "Sequential"]
    assert marked_link(tab) == ("cut here", ".grad_fn")
    assert "w = w.detach().requires_grad_()" in texts(tab, f"{FIRST} dd.fix code")
    assert tagged(tab, "carried over") == [line] and tab.locator(f"{FIRST} path.fault").count() > 0

    share = texts(tab, ".legend li")[0]
    assert size_in(share) == pytest.approx(30 * size_in(text(tab, f"{FIRST} .figure")), rel=0.15)
    assert 2 < int(re.search(r"established in step (\d+)", share)[1]) < 30
    assert re.match(r"Full in about [\d,]+ steps An estimate", text(tab, ".runway"))
    assert texts(tab, ".part.found th") == ["Saved for backward mostly 1"]


def test_a_leak_is_named_in_a_peak_between_steps(watch, checked):
    watch(programs.SPIKE_BESIDE_A_LEAK, deep=True)
    tab = checked("train.py")
    assert "between steps" in text(tab, "caption")
    assert texts(tab, ".part.found th") == ["Saved for backward mostly 1"]


def test_a_list_that_is_never_emptied(example):
    tab = example("cycle_face_swap.py")
    assert texts(tab, f"{FIRST} .hop code")[:3] == ["trainer", ".embedder", ".pyramid"]
    mark, hop = marked_link(tab)
    assert mark == "cut here" and re.fullmatch(r"\[\d+\]", hop)  # detaching would free next to nothing
    assert texts(tab, ".item.found th") == ["trainer.embedder.pyramid 8×32×24×24 float32 1"]
    assert size_in(text(tab, ".legend li")) == pytest.approx(53 * MIB, rel=0.15)


def test_graphs_that_wait_for_one_backward(example):
    tab = example("cvar_preference_learning.py")
    assert text(tab, "h1").endswith("with every batch")
    assert marked_link(tab) == ("piles up", ".grad_fn")  # a cut would lose the gradient
    assert "gradhound.stream_sum" in text(tab, "dd.fix")
    assert tab.locator(".plot .share").count() > 0 and texts(tab, ".runway") == []  # each backward frees it all
    assert texts(tab, ".item th")[0] == "learner.policy.* ×2, line 37 48×16×24×24 float32"


def test_a_second_backward(example):
    tab = example("teacher_domain_adaptation.py")
    assert text(tab, "h1") == "An autograd error ended the run in step 2"
    assert texts(tab, ".hop code") == ["extra_set", ".tensors", "[1]", ".grad_fn"]
    assert texts(tab, ".band h4") == ["Freed by the earlier backward", "The backward that failed"]
    assert tagged(tab, "shared") == ["scores = network(x)[0].exp()[:, 1]"]
    assert tab.locator("path.fault").count() == 1


def test_an_evaluation_that_builds_graphs(example):
    tab = example("wide_resnet_evaluation.py")
    assert text(tab, "h1").endswith("on cpu is held for nothing")
    assert "with torch.no_grad():" in texts(tab, "dd.fix code")
    assert size_in(text(tab, ".legend li")) == size_in(text(tab, ".figure")) > 50 * MIB
    assert tab.locator(".burst").bounding_box()["height"] > tab.locator(".plot").bounding_box()["height"] / 2
    assert peak_rows(tab)["Saved for backward"] > 50 * MIB


def test_a_clean_run_says_where_its_memory_goes(watch, checked, capsys):
    watch(programs.CLEAN)
    tab = checked("train.py")
    assert (text(tab, "h1"), text(tab, ".tally")) == ("No fault found", "Watched 24 steps.")
    assert texts(tab, ".finding, .legend, .runway, .caveat") == [] and tab.locator(".plot").count() == 1

    rows, weights, narrow = peak_rows(tab), 2 * 4 * (2 * 128 * 512 + 512 + 128), 256 * 128 * 4
    assert rows["Parameters"] == rows["Gradients"] == weights
    assert rows["Optimizer state"] == pytest.approx(2 * weights, abs=64)  # two moments, and step counters
    assert rows["batch"] == narrow
    # Each block's GELU saves its input, and the layer after it the output. The first block's input is `batch`.
    assert [sum(size for name, size in rows.items() if f"line {line}" in name) for line in (9, 10)] == [
        9 * narrow,
        8 * narrow,
    ]

    printed = capsys.readouterr().out.partition("The peak on cpu")[2].partition("in all")[0]
    assert "256×512 float32, at train.py:9 in Block.forward" in printed
    *parts, total = (size_in(line) for line in printed.splitlines() if re.match(r" {0,11}\d", line))
    assert len(parts) == 6 and sum(parts) == pytest.approx(total, abs=0.3 * MIB)


def test_a_peak_in_an_untraced_step_is_divided_by_estimate(watch, checked, capsys):
    watch(programs.LATE_PEAK)
    tab = checked("train.py")
    assert sum(size for name, size in peak_rows(tab).items() if "line 10" in name) == pytest.approx(
        2 * 4096 * 512 * 4, rel=0.1
    )
    assert text(tab, ".item:has-text('line 10') .size").startswith("≈") and "An estimate" in text(tab, "#peak")
    assert "train.py:10 in Block.forward (an estimate)" in capsys.readouterr().out


def test_two_ranks_stand_side_by_side(checked, tmp_path):
    result = gradhound(write_program(tmp_path, programs.TWO_RANKS), "run", "-o", "run", "--html", "a.html", "train.py")
    assert result.status == 0, result.stderr
    tab = checked("train.py", (tmp_path / "a.html").read_text(encoding="utf-8"))
    assert text(tab, ".pill") == "only on rank 0"
    assert texts(tab, ".ranks h3") == ["Rank 0 cpu", "Rank 1 cpu"]
    leaking, healthy = tab.locator(".ranks article").all()
    assert leaking.bounding_box()["y"] == healthy.bounding_box()["y"]
    assert texts(leaking, ".level") == texts(healthy, ".level")
    assert "retained-graph" in leaking.inner_text() and leaking.locator(".share").count() > 0
    assert "No findings" in healthy.inner_text() and healthy.locator(".share").count() == 0


def test_a_killed_run_shows_its_last_evidence(checked, tmp_path):
    result = gradhound(write_program(tmp_path, programs.KILLED), "run", "-o", "run", "--html", "a.html", "train.py")
    assert result.status == -9
    tab = checked("train.py", (tmp_path / "a.html").read_text(encoding="utf-8"))
    assert text(tab, ".caveat").startswith("The run was cut short by SIGKILL")
    assert text(tab, ".cause > div > code") == "scores.append(model(batch).mean())"
    assert texts(tab, ".legend li")[0].startswith("Finding 1 holds")


def test_running_out_of_memory_lists_what_filled_the_device(watch, checked):
    watch(programs.LEAKING, memory_limit=50 * MIB)
    tab = checked("train.py")
    assert text(tab, "h1") == "The run ran out of memory on cpu"
    assert texts(tab, ".kind") == ["retained-graph", "out-of-memory"] and texts(tab, ".runway") == []
    assert "when it ran out" in text(tab, "caption")
    assert 49 * MIB < peak_rows(tab)["In all, of 50 MiB"] <= 50 * MIB


def test_a_fault_inside_a_library_is_labelled(watch, checked, tmp_path):
    (tmp_path / "site-packages" / "meters-1.2.dist-info").mkdir(parents=True)
    (tmp_path / "site-packages" / "meters-1.2.dist-info" / "METADATA").write_text("Name: meters\nVersion: 1.2\n")
    (tmp_path / "site-packages" / "meters.py").write_text(programs.LIBRARY)
    [finding] = watch(programs.USES_LIBRARY).findings
    tab = checked("train.py")
    assert text(tab, ".pill") == f"inside {finding['library']}" and finding["library"].startswith("meters")
    assert text(tab, ".cause > div > code") == "meter.update(model(batch).mean())"
    assert "self.seen.append(value)" in texts(tab, ".mention .line")
    assert "meters" not in text(tab, ".finding h2") and text(tab, ".figure").endswith("a step on cpu")


def test_a_notebook_shows_the_page_below_the_cell(zygote, visit, tmp_path):
    result = zygote.run(write_program(tmp_path, programs.NOTEBOOK), watched=False)
    assert result.status == 0, result.stderr
    output = (tmp_path / "output.html").read_text(encoding="utf-8")
    notebook = visit(f"<!doctype html><link rel=icon href=data:,><style>h1 {{ display: none }}</style>{output}")
    frame = notebook.frames[1]
    assert frame.locator("h1").is_visible() and text(frame, "h1").startswith("Memory on cpu grows")
    assert re.fullmatch(r"<cell \d>:8", text(frame, ".place > code"))
    assert text(frame, ".cause > div > code") == "scores.append(model(batch).mean())"
    assert_peak_adds_up(frame)

    height = frame.evaluate("Math.ceil(document.documentElement.getBoundingClientRect().height)")
    notebook.wait_for_function("height => document.querySelector('iframe').clientHeight === height", arg=height)
    frame.locator(".tally a").click()
    assert frame.evaluate("document.querySelector(':target').id") == "finding-1"


def test_captures_of_every_kind_and_age_make_a_page(visit, tmp_path):
    captures = sorted((TESTS / "captures").glob("*/*.capture"))
    assert captures
    for capture in captures:
        tab = visit(page_of(capture, tmp_path, "--json", str(tmp_path / "report.json")))
        findings = json.loads((tmp_path / "report.json").read_text())["findings"]
        assert texts(tab, ".kind") == [each["kind"] for each in findings], capture.name
        assert_fits_a_narrow_window(tab)
        assert "gradhound explain" not in page_of(capture, tmp_path, "--no-source"), capture.name  # its last resort
        tab.close()


def test_the_loss_and_norms_are_plotted_up_to_the_nan(visit, tmp_path):
    capture = TESTS / "captures" / "cases" / "alloy-strength.capture"
    tab = visit(page_of(capture, tmp_path))
    assert [each.split(",")[0] for each in texts(tab, "#training figcaption")] == [
        "Loss",
        "Norm of the gradients",
        "Norm of the weights",
    ]
    step = re.search(r"at step (\d+)", text(tab, ".finding h2"))[1]
    assert f"step {step}," in text(tab, "#training > .aside") and tab.locator("#training .event").count() == 3
    tab.locator("#training .plot").first.focus()
    assert re.fullmatch(r"Step \d+: [\d.]+e\+\d+", texts(tab, "#training .readout")[0])


def test_modules_that_the_gradient_does_not_reach_are_marked(visit, tmp_path):
    tab = visit(page_of(TESTS / "captures" / "cases" / "patch-codec.capture", tmp_path))
    assert "zero" in texts(tab, ".reach td b") and tab.locator(".reach .bar i").count() > 0
