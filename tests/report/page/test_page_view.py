"""Devices, long runs, the keyboard and the themes. With no GPU at hand, the figures are written out as evidence."""

from dataclasses import replace

import pytest
from page_support import (
    GIB,
    MIB,
    assert_fits_a_narrow_window,
    assert_peak_adds_up,
    evidence_of,
    peak_rows,
    text,
    texts,
)

from gradhound._capture.records import Holding, Line, Link, Loop, Peak, Row, Sample, Size, Stage
from gradhound._diagnose.verdict import verdict_on
from gradhound._host_memory import host_capacity
from gradhound._report import page
from gradhound._watcher.program.loops import MemorySeries

# The least ratio of lightness between each piece of text and the colour behind it.
WEAKEST_CONTRAST = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const lightness = colours => {
        for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1) }
        const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data]
            .map(each => each / 255).map(each => each <= 0.04045 ? each / 12.92 : ((each + 0.055) / 1.055) ** 2.4);
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    const behind = each => each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : [];
    const hasText = each => [...each.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim());
    return Math.min(...[...document.querySelectorAll("body :not(script)")].filter(hasText).map(each => {
        const ratio = lightness(behind(each)) / lightness([getComputedStyle(each).color]);
        return Math.max(ratio, 1 / ratio);
    }));
}"""


def line(number):
    source = f"hidden_{number} = self.layers[{number}](hidden, attention_mask=mask, position_ids=positions) * scale"
    return Line("/run/models/transformer/modeling.py", number, "Transformer.forward", source)


def leak(number, steps, rate, loop="0", graphs=True):
    sizes = tuple(
        Size(
            step,
            step,
            step,
            step * graphs,
            10 * step * graphs,
            gained=True,
            **{"saved" if graphs else "own": {"cuda:0": step * rate}},
        )
        for step in steps
    )
    links = (Link("trainer", "Trainer"), Link(f".kept_{number}", "list"), Link("[0]", "Tensor"))
    sketch = tuple(Stage(line(index), 9, MIB, ("Addmm",), tuple(range(index))[-2:]) for index in range(12))
    holder, stores = f"trainer.kept_{number}", ((line(100 + number),),)
    return Holding(holder, loop, holder, "collection", sizes, stores=stores, links=links, sketch=sketch * graphs)


def on_a_device():
    """Two leaks and a cache, which together take 40 MiB a step of 8 GiB."""
    steps = range(2, 26)
    samples = tuple(Sample(step, {"cuda:0": GIB + step * 40 * MIB, "cpu": 900 * MIB}) for step in range(1, 26))
    loop = Loop("0", "backward", (line(1),), 25, samples=samples, capacity={"cuda:0": 8 * GIB})
    rows = (Row("parameters", GIB - MIB), Row("saved", 800 * MIB), Row("holder", 200 * MIB, "trainer.kept_3"))
    peak = Peak("cuda:0", (line(1),), 25, (*rows, Row("unexplained", MIB), Row("reserve", 300 * MIB)))
    leaks = leak(1, steps, 20 * MIB), leak(2, steps, 12 * MIB), leak(3, steps, 8 * MIB, graphs=False)
    return page.render(verdict_on([evidence_of(loop, peak, *leaks)]))


def test_each_device_has_a_chart_and_the_shares_project_to_a_full_one(visit):
    tab = visit(on_a_device())
    assert texts(tab, "figcaption b") == ["cuda:0", "cpu"]
    device = tab.locator("figure").first
    assert texts(device, ".legend li") == [
        f"Finding {number} holds {size} MiB established in step 4" for number, size in ((1, 500), (2, 300), (3, 200))
    ]
    assert text(device, ".runway b") == "Full in about 150 steps"  # (8192 - 2024) / 40
    assert peak_rows(tab)["In all"] == GIB + 1300 * MIB
    assert_peak_adds_up(tab)
    assert_fits_a_narrow_window(tab)


@pytest.mark.parametrize(
    ("phase", "saved_at", "is_named"),
    [
        *((phase, (line(7),), True) for phase in ("forward", "backward", "evaluation", "between-steps", "unknown")),
        *((phase, (line(8),), False) for phase in ("forward", "between-steps")),  # it was emptied before the peak
        ("forward", (), True),
        ("between-steps", (), False),
    ],
)
def test_a_leak_is_named_in_the_peak_whose_graphs_came_from_its_lines(visit, phase, saved_at, is_named):
    holding = replace(leak(1, range(2, 26), 20 * MIB), built_by=(line(7),))
    peak = Peak("cuda:0", (line(2),), 25, (Row("saved", 600 * MIB, stack=saved_at),), phase)
    tab = visit(page.render(verdict_on([evidence_of(Loop("0", "backward", (line(1),), 25), peak, holding)])))
    assert texts(tab, ".part.found th") == ["Saved for backward mostly 1"] * is_named


def test_nothing_is_told_by_colour_alone(visit):
    tab = visit(on_a_device())
    device = tab.locator("figure").first
    fills = device.locator(".plot .share").evaluate_all("all => all.map(one => getComputedStyle(one).backgroundImage)")
    assert [fill.partition("(")[0] for fill in fills] == ["none", "repeating-linear-gradient", "radial-gradient"]
    assert texts(device, ".milestone") == ["1, 2, 3"] and texts(device, ".plot .number") == ["1", "2"]
    assert texts(tab, ".severity") == ["warning", "warning", "note"]


def test_the_keyboard_reaches_and_works_everything(visit):
    tab = visit(on_a_device())
    controls = tab.locator("a:visible, button:visible, summary:visible, .plot").all()
    for control in controls:
        tab.keyboard.press("Tab")
        assert (
            control.evaluate("one => one === document.activeElement && getComputedStyle(one).outlineStyle") == "solid"
        )

    tab.locator(".plot").first.focus()
    tab.keyboard.press("Home")
    for _ in range(9):
        tab.keyboard.press("ArrowRight")
    readout = "Step 10: 1.4 GiB · finding 1: 200 MiB · finding 2: 120 MiB · finding 3: 80 MiB"
    assert texts(tab, ".readout")[0] == tab.get_by_role("slider").first.get_attribute("aria-valuetext") == readout

    fix = tab.locator("#finding-3 dd.fix")
    assert not fix.is_visible()
    tab.locator(".legend a[href='#finding-3']").first.press("Enter")
    assert fix.is_visible()
    tab.locator("#finding-3 > summary").press("Space")
    assert not fix.is_visible()


def test_light_and_dark_follow_the_system_and_the_switch(visit):
    tab = visit(on_a_device())

    def paper():
        return tab.evaluate("getComputedStyle(document.documentElement).backgroundColor")

    light = paper()
    assert tab.evaluate(WEAKEST_CONTRAST) >= 4.5
    tab.emulate_media(color_scheme="dark")
    assert paper() != light
    assert tab.evaluate(WEAKEST_CONTRAST) >= 4.5
    tab.locator("#theme").press("Enter")
    assert paper() == light


def test_a_million_steps_on_many_ranks_with_many_findings_stay_under_a_megabyte(visit):
    state = MemorySeries()
    for step in range(20, 10**6 + 1, 20):
        state.add_sample(step, {"cuda:0": GIB + 40 * 1024 * step, "cpu": GIB + 7000 * step})
    samples, censuses = tuple(state.samples), range(125_000, 10**6 + 1, 125_000)
    loops = [Loop(key, "backward", (line(int(key)),), 10**6, samples=samples) for key in "012"]
    leaks = [leak(number, censuses, 1024, loop=str(number % 3)) for number in range(36)]
    ranks = [evidence_of(*loops, *(leaks[:15:3] if rank else leaks), rank=rank) for rank in range(20)]
    html = page.render(verdict_on(ranks))
    assert len(html.encode()) < 10**6
    tab = visit(html)
    assert text(tab, ".tally").startswith("36 warnings in 1,000,000 steps")
    assert texts(tab.locator(".plot").first, ".step")[-1] == "1M"
    assert "And 6 more" in text(tab, "#findings > .aside") and "16 of 20" in text(tab, "#ranks h2")


@pytest.mark.parametrize(
    ("groups", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_the_host_is_full_at_the_limit_of_the_job(groups, file, tmp_path):
    machine = host_capacity(tmp_path)
    files = {"proc/self/cgroup": groups, f"sys/fs/cgroup/{file}": f"{MIB}\n", "sys/fs/cgroup/memory.max": "max\n"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert host_capacity(tmp_path) == MIB < machine
