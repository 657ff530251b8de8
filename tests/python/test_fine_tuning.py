"""The plain PyTorch example, on a real model."""

import re

import pytest

import spillfs
from support.system import REPOSITORY

pytest.importorskip("transformers", reason="the example needs torch and transformers")
from support.training import run_python  # noqa: E402

MODEL = "distilbert/distilgpt2"
pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


@pytest.fixture(scope="module", autouse=True)
def downloaded():
    fetch = f"""if True:
        import transformers
        try:
            for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
                kind.from_pretrained({MODEL!r})
        except OSError as error:
            print(error)
    """
    if failure := run_python("-c", fetch):
        pytest.skip(f"{MODEL} cannot be downloaded: {failure}")


def test_the_example_learns_within_both_budgets(jobs):
    (jobs.home / "text").write_text("Swap space holds what memory cannot, until it is needed again. " * 40)
    prefix = (jobs.binary, "run", "--cache=64M", *jobs.store_flags, "--")
    example = (REPOSITORY / "docs/examples/fine_tune.py", "--text=text", "--steps=4")
    output = run_python("-W", "error::RuntimeWarning", *example, prefix=prefix, cwd=jobs.home)
    rows = [
        list(map(float, row))
        for row in re.findall(r"loss (.*), activations (.*) of (.*) MiB, optimizer (.*) MiB", output)
    ]
    assert len(rows) == 4 and rows[-1][0] < rows[0][0] - 0.1
    assert all(held <= 48 < saved and state <= 128 for _, held, saved, state in rows)
    weights = spillfs.load(jobs.home / "output/model.safetensors", "lm_head.weight")
    assert weights["lm_head.weight"].shape == (50257, 768)
    reloading = """if True:
        import spillfs, transformers
        transformers.AutoTokenizer.from_pretrained("output")
        model = transformers.AutoModelForCausalLM.from_pretrained("output")
        print(model.lm_head.weight.equal(spillfs.load("output")["lm_head.weight"]))
    """
    assert run_python("-c", reloading, cwd=jobs.home) == "True\n"
    assert jobs.leftovers() == []


def test_autocast_keeps_a_budget_that_is_smaller_than_one_cast(mount):
    script = f"""if True:
        import sys, torch, transformers, spillfs.torch
        model, tokens = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}), torch.arange(16)[None]
        def gradients():
            with torch.autocast("cpu"):
                loss = model(tokens, labels=tokens).loss
            return torch.autograd.grad(loss, list(model.parameters()))
        expected = gradients()
        with spillfs.torch.Offloader(sys.argv[1], "32M") as offloader:
            assert all(map(torch.equal, gradients(), expected))
        print(offloader.report.peak_bytes, offloader.report.uncounted_bytes["cast"])
    """
    peak, cast = map(int, run_python("-c", script, mount.path).split())
    assert peak <= 32 << 20 and cast == 2 * 50257 * 768
