"""What the cases in cases/numerics do not show: stacks, precision, default runs, and the cost in waits."""

import pytest
from support.runner import gradhound, write_program

NET = """\
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
"""


def loop(*body, steps=40, setup="", ending=("opt.zero_grad()", "loss.backward()", "opt.step()")):
    lines = ["x = torch.randn(6, 8)", *body, *ending]
    return f"{NET}{setup}\nfor step in range({steps}):\n" + "".join(f"    {each}\n" for each in lines)


RARE = "rare = FAULT and step == 33"
ORIGINS = {
    "a division": ("forward", "count = torch.tensor(0.0 if rare else 3.0)", "loss = model(x).sum() / count  # cause"),
    "a root at 0": ("backward", "x = model(x) * (not rare)", "loss = x.square().sum().sqrt()  # cause"),
    "the where trap": (
        "backward",
        "y = model(x).square() + 1 - 9 * rare",
        "root = y.sqrt()  # cause",
        "loss = torch.where(y > 0, root, 0).sum()",
    ),
    "an infinite target": (
        "input",
        "y = torch.full((6, 4), torch.inf if rare else 1.0)  # cause",
        "loss = F.l1_loss(model(x), y)",
    ),
    "a complex number": (
        "backward",
        "spectrum = torch.fft.rfft(model(x) * (1e-24 if rare else 1))",
        "loss = spectrum.angle().sum()  # cause",
    ),
    "under autocast": (
        "forward",
        "with torch.autocast('cpu'):",
        "    p = model(x).sigmoid() * (not rare)",
        "    loss = -p.log().mean()  # cause",
    ),
}


@pytest.mark.parametrize("name", ORIGINS)
def test_the_origin_and_line_of_a_rare_nan(name, pair):
    origin, *body = ORIGINS[name]
    finding = pair(loop(RARE, *body), "non-finite", "error", numerics=True)
    assert finding["origin"] == origin and "step 34" in finding["summary"]


@pytest.mark.parametrize("count", ["kept.sum()", "kept.any()", "int(kept.sum())", "float(kept.sum())"])
def test_a_divisor_of_any_type_is_seen_to_be_zero(count, pair):
    body = ("kept = torch.full((6, 1), not rare)", f"loss = (model(x) * kept).sum() / {count}  # cause")
    assert "clamp(min=1)" in pair(loop(RARE, *body), "non-finite", "error", numerics=True)["advice"]


def test_a_program_that_stops_itself_after_a_bad_gradient(pair):
    source = loop(RARE, "loss = (model(x) * (not rare)).square().sum().sqrt()  # cause", steps=34)
    source = "def main():\n" + "".join(f"    {line}\n" for line in source.splitlines()) + "main()\n"
    assert pair(source, "non-finite", "error", numerics=True)["origin"] == "backward"


def test_the_users_own_optimizer(pair):
    setup = """
class Normed(torch.optim.Optimizer):
    def __init__(self, weights): super().__init__(weights, {})
    @torch.no_grad()
    def step(self):
        for w in self.param_groups[0]["params"]: w -= 0.01 * w.grad / (w.grad.norm() + 1e-9 * (not FAULT))
opt = Normed(model.parameters())  # cause
"""
    finding = pair(
        loop("loss = model(x).square().mean() * (step != 20)", setup=setup), "non-finite", "error", numerics=True
    )
    assert finding["origin"] == "optimizer" and "in its step()" in finding["advice"]


def test_a_rate_that_is_not_finite(pair):
    ending = ("opt.zero_grad()", "loss.backward()", "opt.step()  # cause")
    body = ["opt.param_groups[0]['lr'] = torch.nan if rare else 0.01", "loss = model(x).square().mean()"]
    assert "schedule" in pair(loop(RARE, *body, ending=ending), "non-finite", "error", numerics=True)["advice"]


def test_an_error_far_from_the_nan(pair):
    body = ["p = (model(x).square() - 9 * rare).sqrt()  # cause", "torch.multinomial(p, 1)", "loss = p.sum()"]
    assert "the run failed after it" in pair(loop(RARE, *body), "non-finite", "error", numerics=True)["evidence"]


def test_a_default_run_gives_the_command_and_a_quiet_one_says_what_it_did_not_check(watch):
    bad = watch(loop("loss = model(x).sum() / (step < 5)", steps=12))
    assert bad.alarms[0]["origin"] is None and "Next: gradhound run --numerics train.py" in bad.text
    assert "Values were not checked" in watch(loop("loss = model(x).sum()")).text


EVERY_RUN = {
    "stale-gradients": loop(
        "loss = model(x).square().mean()",
        ending=("if not FAULT: opt.zero_grad()", "loss.backward()", "opt.step()  # cause"),
    ),
    "wrong-mode": loop(
        "if step == 9:",
        "    model.eval()  # cause",
        "    with torch.no_grad(): model(x)",
        "    if not FAULT: model.train()",
        "loss = model(x).square().mean()",
    ),
    "broken-graph": loop(
        "loss = model(x).square().mean()",
        setup="opt = torch.optim.Adam(model.parameters())  # cause",
        ending=("opt.zero_grad()", "loss.backward()", "if not FAULT: opt.step()"),
    ),
}


@pytest.mark.parametrize("kind", EVERY_RUN)
def test_what_needs_no_values(kind, pair):
    pair(EVERY_RUN[kind], kind, "warning" if kind == "wrong-mode" else "error")


def test_a_gradient_that_round_kills(pair):
    body = [
        "h = model[:2](x)",
        "q = h.round() if FAULT else h + (h.round() - h).detach()  # cause",
        "loss = model[3](q).square().mean()",
    ]
    pair(loop(*body), "zero-gradient", "error", numerics=True)


def test_a_warm_up_that_never_begins(pair):
    setup = "schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda at: min(1, at / 10))  # cause"
    ending = ("opt.zero_grad()", "loss.backward()", "opt.step()", "if not FAULT: schedule.step()")
    pair(loop("loss = model(x).square().mean()", setup=setup, ending=ending), "lost-update", "error", numerics=True)


QUIET = {
    "a scaler's skipped steps": loop(
        "with torch.autocast('cpu', torch.float16): loss = model(x).square().mean()",
        setup="scaler = torch.amp.GradScaler('cpu', init_scale=2.0**30)",
        ending=("opt.zero_grad()", "scaler.scale(loss).backward()", "scaler.step(opt)", "scaler.update()"),
    ),
    "accumulation": loop(
        "loss = model(x).square().mean()", ending=("loss.backward()", "if step % 4 == 3: opt.step(); opt.zero_grad()")
    ),
    "a mask": loop("loss = model(x).masked_fill(torch.arange(4) > 1, -torch.inf).log_softmax(1)[:, 0].mean()"),
    "a zero start": loop("loss = (model(x) - 1).square().mean()", setup="nn.init.zeros_(model[3].weight)"),
}


@pytest.mark.parametrize("name", QUIET)
def test_correct_programs_are_quiet_and_bit_identical(name, both):
    result = both(QUIET[name] + "print(model[0].weight.tolist(), torch.rand(1).item())\n", numerics=True)
    assert result.alarms == [] and "were checked at every step" in result.text


def test_a_compiled_region_is_named(pair):
    setup = "f = torch.compile(lambda y, k: (y.square() * k).log().sum(), backend='aot_eager')  # cause"
    source = loop(RARE, "k = torch.tensor(0.0 if rare else 1.0)", "y = model(x)", "loss = f(y, k)", setup=setup)
    assert "the compiled region" in pair(source, "non-finite", "error", numerics=True)["summary"]


RANKS = """
import os, sys, torch.distributed as dist
dist.init_process_group("gloo")
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Linear(8, 8), nn.Linear(8, 8)
    def forward(self, x, step):
        x = self.body(x)
        if step < 3 or sys.argv[1] != "unused":  # skips
            x = self.extra(x)
        return x
model = Net()
if sys.argv[1] == "sharded":
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
else:
    model = nn.parallel.DistributedDataParallel(model)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(14):
    opt.zero_grad()
    y = model(torch.randn(4, 8), step) * (step != 10 or dist.get_rank() == 0)
    loss = y.square().sum().sqrt()  # cause
    loss.backward()
    opt.step()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("how", ["replicated", "sharded", "unused"])
def test_ranks(how, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    result = gradhound(write_program(tmp_path, RANKS), "run", "--numerics", *launcher, "train.py", how)
    [finding] = result.alarms
    if how == "unused":
        assert (finding["kind"], finding["holder"]) == ("broken-graph", "extra"), result.stderr
        assert result.source(finding["cause"]).endswith("# skips")
    else:
        assert (finding["origin"], finding["ranks"]) == ("backward", [1]), result.stderr
        assert result.source(finding["cause"]).endswith("# cause")


TRAINERS = {
    "lightning": """
import lightning as L
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)
    def training_step(self, x, index):
        return -(self.layer(x).sigmoid() * (index != 20)).log().mean()  # cause
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(100, 8), 4))
""",
    "transformers": """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
rows = torch.randint(64, (30, 8))
data = [{"input_ids": ids, "labels": ids if at != 20 else ids * 0 - 100} for at, ids in enumerate(rows)]
args = TrainingArguments("out", per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True, report_to=[])
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64))
Trainer(model, args, train_dataset=data).train()  # cause
""",
}


@pytest.mark.parametrize("name", TRAINERS)
def test_trainers(name, watch):
    result = watch(TRAINERS[name], numerics=True)
    [finding] = result.alarms
    assert finding["origin"] == "forward" and result.source(finding["cause"]).endswith("# cause"), result.text


def test_it_can_be_asked_for_in_a_block_and_in_the_projects_settings(zygote, tmp_path):
    source = loop("loss = model(x).sum() / torch.tensor(float(step < 5))", steps=8)
    block = "import gradhound\nwith gradhound.watch(numerics=True) as hound:\n"
    block += "".join(f"    {line}\n" for line in source.splitlines()) + "print(hound.findings[0].origin)\n"
    assert zygote.run(write_program(tmp_path, block), watched=False).stdout == "forward\n"
    (tmp_path / "pyproject.toml").write_text("[tool.gradhound]\nnumerics = true\n")
    assert gradhound(write_program(tmp_path, source), "run", "train.py").alarms[0]["origin"] == "forward"
