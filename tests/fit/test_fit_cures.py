"""Each cure on a program that needs it, and the lookalikes on which it would change the training."""

import pytest

WIDE = "model = nn.Sequential(nn.Linear(16, 1024), {middle}nn.Tanh(), nn.Linear(1024, 16))\n"
MLP = WIDE.format(middle="")
BATCH = "x, y = torch.randn(2048, 16), torch.randint(16, (2048,))\n"
BLOCKS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(16, 512), {middle}, nn.Tanh(), nn.Linear(512, 16)) for _ in range(8))
        self.blocks = nn.ModuleList(blocks)
    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x
model = Net()
"""

SPLITTING_LOSSES = {
    "mean": ("loss = F.cross_entropy(model(x), y)", "len(x_part) / len(x)"),
    "sum": ("loss = 1e-3 * F.cross_entropy(model(x), y, reduction='sum')", "loss_part.backward()"),
    "ignored labels": ("y[:700] = -100\nloss = F.cross_entropy(model(x), y)", "(y_part != -100).sum()"),
    "mask": ("mask = (y > 9).float()\nloss = (model(x).square().sum(1) * mask).sum() / mask.sum()", "mask_part.sum()"),
    "a later line reads the outputs": ("out = model(x)\nloss = out.square().mean()", "torch.cat(out)"),
}


@pytest.mark.parametrize("name", SPLITTING_LOSSES)
def test_micro_batches_are_weighted_as_the_loss_is(name, patched):
    body, weighting = SPLITTING_LOSSES[name]
    source = MLP + "import atexit; atexit.register(lambda: print(out.sum().item()))\n" * ("outputs" in name)
    added = patched(source, 10, BATCH + body)
    assert weighting in added and "checkpoint" not in added


@pytest.mark.parametrize(
    "loss", ["F.cross_entropy(model(x), y).sqrt()", "model(x).mean(0).square().sum()", "model(x).logsumexp(0).mean()"]
)
def test_a_loss_that_does_not_split_stays_whole_and_costs_no_wrong_trial(loss, fit):
    result = fit(MLP, 10, f"{BATCH}loss = {loss}")
    assert (result.status, result.report["rejected"]) == (0, []), result.said
    assert "checkpoint(model, part" in result.patch and "backward()" not in "".join(result.added)


def test_a_function_is_judged_by_what_it_is_and_not_by_its_name(patched):
    source = MLP + "def checkpoint(rows):\n    return torch.cat([model(rows), rows.new_ones(len(rows), 1)], 1)\n"
    added = patched(source, 10, BATCH + "loss = checkpoint(x).mean(0).square().sum()")
    assert "split(" in added


def test_dropout_is_recomputed_and_micro_batches_are_shown_beside_it(fit):
    source, body = BLOCKS.format(middle="nn.Dropout(0.1)"), BATCH + "loss = F.cross_entropy(model(x), y)"
    exact = fit(source, 30, body)
    assert "checkpoint(block, x, use_reentrant=False)" in exact.patch and "--redraw-dropout would" in exact.said
    assert "equal the original's in the whole run" in exact.patch
    redrawn = fit(source, 30, body, redraw_dropout=True)
    assert "x_part" in redrawn.patch and redrawn.report["after"]["proof"].startswith("with dropout off")


def test_batch_norm_gets_a_recomputation_that_updates_it_once(patched):
    source = BLOCKS.format(middle="nn.BatchNorm1d(512)")
    source += "import atexit; atexit.register(lambda: print(model.blocks[0][1].running_var.sum().item()))\n"
    assert "gradhound.checkpointed(" in patched(source, 30, BATCH + "loss = F.cross_entropy(model(x), y)")


def test_a_flat_sequential_is_cut_into_segments(patched):
    source = (
        "model = nn.Sequential(*(e for _ in range(12) for e in (nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ELU())))\n"
    )
    assert "segments = [" in patched(source, 32, "loss = model(torch.randn(4096, 128)).sin().mean()")


def test_many_classes(patched):
    source = "model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 4000))\n"
    assert "chunked_logits(model[2]" in patched(source, 20, BATCH + "loss = F.cross_entropy(model(x), y)")


def test_all_pairs(patched):
    body = "a, b = model(torch.randn(2, 2048, 16))\nlogits = a @ b.T / 4\nrows = torch.arange(2048)\n"
    body += "loss = F.cross_entropy(logits, rows) + F.cross_entropy(logits.T, rows)"
    assert "chunked_logits(rows=" in patched("model = nn.Linear(16, 16)\n", 15, body)


ATTENTION = {
    "causal": (
        "s = q @ k.transpose(-2, -1) * 0.25\ns = s.masked_fill(later, float('-inf'))\nout = s.softmax(-1) @ v",
        "is_causal=True",
    ),
    "padded": (
        "s = torch.matmul(q, k.mT) / 4\nif keep is not None:\n    s = s.masked_fill(keep == 0, -1e9)\n"
        "p = F.softmax(s, dim=-1)\nout = torch.matmul(p, v)",
        "attn_mask=keep != 0 if keep is not None else None",
    ),
    "einsum": (
        "s = torch.einsum('bhid,bhjd->bhij', q, k)\nout = torch.einsum('bhij,bhjd->bhid', s.softmax(-1), v)",
        "scale=1.0",
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_fused(name, patched):
    source = (
        "model = nn.Linear(16, 16); later = torch.ones(768, 768).triu(1) > 0; keep = torch.arange(768)[None] < 700\n"
    )
    body = f"q, k, v = model(torch.randn(3, 1, 4, 768, 16))\n{ATTENTION[name][0]}\nloss = out.square().mean()"
    added = patched(source, 10, body)
    assert "scaled_dot_product_attention" in added and ATTENTION[name][1] in added


def test_messages_along_edges_are_added_up_in_parts(patched):
    source = """
    from types import SimpleNamespace
    model = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 16))
    graph = SimpleNamespace(src=torch.randint(100, (20000,)), dst=torch.randint(100, (20000,)))
    """
    body = "h = torch.randn(100, 16)\nm = model(h[graph.src] - h[graph.dst])\n"
    body += "inbox = torch.zeros_like(h).index_add(0, graph.dst, m)\nloss = inbox.tanh().mean()"
    assert "graph.dst.split(" in patched(source, 3, body)


def test_a_total_over_batches_is_streamed(patched):
    source = MLP + "def batches():\n    for _ in range(24): yield torch.randn(4096, 16), 1\n"
    source = source.replace("1024", "32")
    body = "total, n = 0, 0\nfor x, k in batches():\n    total = total + 0.5 * model(x).square().mean(0)\n    n += k\n"
    added = patched(source, 5, body + "loss = (total / n).max()")
    assert 'gradhound.stream_sum(terms_of, batches(), replay="disk")' in added


def test_a_state_through_time_is_recomputed_in_stretches(patched):
    body = "h, outs = torch.zeros(512, 64), []\nfor t in range(64):\n    h = model(h + t).tanh()\n"
    body += "    outs.append(h.mean())\n"
    added = patched(
        "model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.1))\n", 7, body + "loss = torch.stack(outs).std()"
    )
    assert "checkpoint(run_turns, turns[start" in added


def test_evaluation_in_batches(patched):
    source = MLP + "with torch.no_grad():\n    print(model(torch.randn(4000, 16)).std().item())\n"
    added = patched(source, 10, "loss = model(torch.randn(8, 16)).square().mean()")
    assert "torch.cat(" in added and "checkpoint" not in added


def test_the_optimizers_working_copies(patched):
    source = """
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
    opt = torch.optim.RMSprop(model.parameters(), 1e-5, weight_decay=0.1, foreach=True)
    for step in range(3):
        opt.zero_grad(); loss = model(torch.randn(4, 512)).square().mean(); loss.backward(); opt.step()
        print(loss.item())
    """
    assert "foreach=False" in patched(source, 31)


def test_a_best_copy_goes_to_disk_and_is_still_read(patched):
    source = """
    import copy
    def main():
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
        opt = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            opt.zero_grad(); model(torch.randn(4, 512)).square().mean().backward(); opt.step()
            if step % 2 == 0:
                best = copy.deepcopy(model.state_dict())
        model.load_state_dict(best)
        print(model[7].bias.sum().item())
    main()
    """
    assert "best = copy_on_disk(model.state_dict())" in patched(source, 20)


def test_overlapping_windows_are_not_stacked(patched):
    source = "model = nn.Linear(16, 1); series = torch.randn(2000, 16)\n"
    source += "data = torch.stack([series[at : at + 200] for at in range(1800)])\n"
    assert "data = [series" in patched(source, 5, "loss = model(data[step]).square().mean()")


def test_a_leak_is_mended_first(patched):
    source = """
    model = nn.Sequential(nn.Linear(16, 1024), nn.Tanh(), nn.Linear(1024, 16)); seen = []
    opt = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(24):
        opt.zero_grad(); model(torch.randn(8, 16)).square().mean().backward(); opt.step()
        seen.append(model(torch.randn(256, 16)).mean())
    print(float(sum(seen)))
    """
    added = patched(source, 8)
    assert ("detach" in added or "no_grad" in added) and "checkpoint" not in added
