"""Small language models, and offloading them with hardly more than the least budget."""

import re

import pytest
import torch

from spillfs.torch import offload

from .system import KIB, MIB

VOCABULARY = 512


def least_budget(model, optimizer=None, **options):
    with pytest.raises(ValueError, match="too small") as refusal:
        offload(model, optimizer, **options | {"budget": 1})
    number, unit = re.search(r'budget="(\d+)([KM])"', str(refusal.value)).groups()
    return int(number) * {"K": KIB, "M": MIB}[unit]


def offloaded(model, optimizer=None, *, directory, spare=256 * KIB, **options):
    if not hasattr(model, "_spillfs"):
        options["directory"] = directory
    options["budget"] = options.get("budget") or least_budget(model, optimizer, **options) + spare
    return offload(model, optimizer, **options)


def configuration(kind="Llama", **options):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "bos_token_id": None, "eos_token_id": None}
    return getattr(transformers, f"{kind}Config")(**sizes | heads | options)


def language_model(kind="Llama", device="cpu", **options):
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(configuration(kind, **options))


def tokens(seed, shape=(2, 16)):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def loss_of(model, seed):
    return model(input_ids=tokens(seed), labels=tokens(seed)).loss


def values_of(model):
    return {name: it.clone().flatten().view(torch.uint8).numpy().tobytes() for name, it in model.state_dict().items()}


def fit(model, optimizer, steps=range(3)):
    """The losses, the gradients' norms, and the weights."""
    seen = []
    for step in steps:
        (loss := loss_of(model, step)).backward()
        seen += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
        optimizer.step()
        optimizer.zero_grad()
    return seen, values_of(model)
