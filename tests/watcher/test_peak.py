"""The peak: its size against sizes that are known, its phase, and its rows."""

import pytest

MIB = 2**20
SPIKE = "spike = lambda: [torch.ones(2**25).sum().item() for _ in range(12)]"  # 128 MiB, which no variable holds
STEPS = """
    {spike}
    class Spiking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x): return x.clone()
        @staticmethod
        def backward(ctx, gradient): at("backward"); return gradient
    class Net(nn.Linear):
        def forward(self, x):
            at("forward" if self.training else "evaluation")
            return Spiking.apply(super().forward(x))
    class Descent(torch.optim.Optimizer):
        def step(self): at("optimizer")
    def at(phase):
        if phase == "{phase}" and step == (0 if phase == "loading" else 3): spike()
    step, net = 0, Net(2048, 2560, bias=False)
    at("loading")
    optimizer = Descent(net.parameters(), {{}})
    for step in range(1, 6):
        net.train()
        net(torch.ones(1, 2048)).sum().backward()
        optimizer.step(); net.zero_grad()
        if step == 3:
            net.eval()
            with torch.no_grad(): net(torch.ones(1, 2048))
"""


def peak_of(result, device="cpu"):
    [peak] = [each for each in result.report["peaks"] if each["device"] == device]
    assert sum(row["bytes"] for row in peak["rows"]) == peak["bytes"]
    return peak


def rows_of(peak):
    return {row["name"]: row for row in peak["rows"]}


@pytest.mark.parametrize("phase", ["loading", "forward", "backward", "optimizer", "evaluation"])
def test_the_peak_is_found_wherever_it_falls(phase, both):
    peak = peak_of(both(STEPS.format(spike=SPIKE, phase=phase), deep=True))
    assert (peak["phase"], peak["step"], peak["estimated"]) == (phase, 3 * (phase != "loading"), False)
    assert peak["bytes"] == pytest.approx((128 + 20 + 20 * (phase == "optimizer")) * MIB, rel=0.002)
    assert rows_of(peak)["parameters"]["bytes"] == 20 * MIB


@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer", "evaluation"])
def test_a_default_run_finds_the_phase_and_says_that_it_estimates(phase, watch):
    lasting = "import time; spike = lambda: (torch.ones(2**25), time.sleep(0.7))"
    result = watch(STEPS.format(spike=lasting, phase=phase))
    peak = peak_of(result)
    assert (peak["phase"], peak["step"], peak["estimated"]) == (phase, 3, True)
    assert peak["bytes"] == pytest.approx((148 + 20 * (phase == "optimizer")) * MIB, rel=0.1)
    assert "Peak: about 1" in result.text


def test_pythons_own_memory_is_not_the_peak(watch):
    source = """
    import time
    text = b"x" * 2**27; time.sleep(0.5)
    net = nn.Linear(512, 512, bias=False)
    for _ in range(4): net(torch.ones(512)).sum().backward()
    """
    assert peak_of(watch(source))["bytes"] == pytest.approx(2 * MIB, rel=0.05)


def test_a_mapped_file_counts_and_numpys_buffer_does_not(watch):
    source = """
    import numpy
    torch.save(torch.ones(2**22), "weights.pt")
    weights, table = torch.load("weights.pt", mmap=True), torch.from_numpy(numpy.ones(2**23, "float32")[1:])
    scale = torch.ones(2**21, requires_grad=True)
    for _ in range(3): scale[:1].sum().backward(); scale.grad = None
    """
    peak = peak_of(watch(source, deep=True))
    assert rows_of(peak)["weights"]["bytes"] == 16 * MIB and "table" not in rows_of(peak)
    assert peak["bytes"] == pytest.approx(32 * MIB, rel=0.01) and not peak["estimated"]  # with `scale` and its gradient


LLAMA = """
    import transformers
    config = transformers.LlamaConfig(
        vocab_size=8000, hidden_size=64, intermediate_size=512, num_hidden_layers=4, num_attention_heads=2,
        tie_word_embeddings=True, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        ids = torch.randint(8000, (4, 128))
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
"""


def test_rows_name_the_modules_of_an_installed_model(watch):
    rows = rows_of(peak_of(watch(LLAMA, deep=True)))
    mlp, loss = rows["model.model.layers.*.mlp"], rows["after model.lm_head"]
    assert (mlp["repeats"], mlp["shape"], mlp["dtype"]) == (4, [4, 128, 512], "float32")
    assert mlp["bytes"] == pytest.approx(4 * 4 * MIB, rel=0.05)  # the gate, its activation, the other half, the product
    assert (loss["shape"], loss["bytes"]) == ([512, 8000], pytest.approx(512 * 8000 * 4, rel=0.01))


@pytest.mark.parametrize(
    "profiler", ["torch.profiler.profile(profile_memory=True)", "torch.autograd.profiler_legacy.profile()"]
)
def test_the_programs_own_profiler_comes_first(profiler, both):
    source = f"""
    import os; os.dup2(os.open(os.devnull, 1), 2)  # the profiler logs the time
    net = nn.Linear(64, 64)
    net(torch.ones(64)).sum().backward()
    with {profiler} as profiled:
        net(torch.ones(64)).sum().backward()
    print(sorted((each.key, each.count) for each in profiled.key_averages() if each.key.startswith("aten")))
    """
    result = both(source, deep=True)
    assert "aten::addmm" in result.stdout and peak_of(result)["estimated"]


def test_recompute_still_measures_its_step_under_deep(both):
    source = """
    import gradhound
    blocks = nn.Sequential(*[nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64)) for _ in range(3)])
    plan = gradhound.recompute(blocks, budget="1GB")
    import os; os.dup2(os.open(os.devnull, 1), 2)  # the profiler logs the time
    for _ in range(2):
        with plan: blocks(torch.ones(32, 64)).sum().backward()
    print(plan.report().count("Sequential["))
    """
    assert both(source, deep=True).stdout == "3\n"


def test_the_limit_counts_what_no_operator_made(watch):
    source = """
    import threading
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(2**22))); thread.start(); thread.join()
    made[0].sum()
    """
    assert [each["kind"] for each in watch(source, memory_limit=8 * MIB).findings] == ["out-of-memory"]
    assert watch(source, memory_limit=20 * MIB).findings == []


def test_the_limit_says_when_it_could_count_nothing(zygote, tmp_path):
    source = """
import torch
net = torch.nn.Linear(9999, 9999, device="meta")
for _ in range(3): net(torch.ones(9999, device="meta")).sum().backward()
"""
    (tmp_path / "train.py").write_text(source)
    [gap] = zygote.run(tmp_path, memory_limit=MIB).report["not_watched"]
    assert "meta device" in gap


@pytest.mark.parametrize("resets", [False, True])
def test_an_accelerators_own_statistic_is_the_peak(resets, watch):
    """The statistics are written out, so no GPU is needed."""
    source = f"""
    from gradhound._watcher.runtime import allocators
    from gradhound._watcher.session import attach
    statistics = dict(current=100 * 2**20, peak=100 * 2**20)
    allocators._statistic = lambda figure, device, moment="current": statistics[moment]
    attach.current.run.loops.allocators.notice("cuda:0")
    weight = torch.ones(4, requires_grad=True)
    weight.register_hook(lambda _: statistics.update(peak=300 * 2**20) if step == 2 else None)
    for step in range(1, 5):
        weight.sum().backward()
        if {resets}: statistics.update(peak=100 * 2**20)
    """
    peak = peak_of(watch(source), "cuda:0")
    assert (peak["bytes"], peak["phase"], peak["step"], peak["estimated"]) == (300 * MIB, "backward", 2, resets)


def test_deep_leaves_workers_and_compiled_code_as_they_were(both):
    source = """
    net = nn.Linear(64, 64)
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    for x in torch.utils.data.DataLoader(torch.randn(64, 64), batch_size=16, num_workers=1):
        compiled(x).square().sum().backward()
    print(net.weight.grad.sum().item(), dict(torch._dynamo.utils.counters["stats"]))
    """
    assert peak_of(both(source, deep=True))["bytes"] > 2 * 64 * 64 * 4


@pytest.mark.parametrize("deep", [False, True])
def test_a_sample_of_unequal_tensors_does_not_raise_the_peak(deep, watch):
    source = """
    import time
    class Net(nn.Linear):
        def forward(self, x):
            parts = [torch.ones(2**20 if index in (0, 1, 19_999) else 1) for index in range(20_000)]
            time.sleep(0.3)
            return super().forward(x)
    net = Net(2048, 4096, bias=False)
    for _ in range(2): net(torch.ones(2048)).sum().backward(); net.zero_grad()
    """
    assert peak_of(watch(source, deep=deep))["bytes"] == pytest.approx(64 * MIB, rel=0.05)


@pytest.mark.parametrize(("kept", "is_tensors"), [("bytearray(2**18)", False), ("torch.ones(2**16)", True)])
def test_a_leak_of_other_memory_is_not_taken_for_temporary_tensors(kept, is_tensors, watch):
    """Either way, 750 MiB pile up."""
    result = watch(f"""
    from gradhound._watcher.runtime import schedule
    spent = schedule.Budget(0, 0)  # as they are once the heap is large
    schedule.FOLLOW_UP_CENSUS = schedule.PEAK_READING = schedule.SMALL_PEAK_READING = spent
    model, kept = nn.Linear(256, 256), []
    for step in range(3000):
        model(torch.ones(256, 256)).sum().backward()
        kept.append({kept})
    """)
    assert (peak_of(result)["bytes"] > 200 * MIB) == is_tensors
