"""The shapes of the models that the workloads train."""

import transformers


def configuration_of(arguments):
    width, layers = arguments.width, arguments.layers
    if arguments.llama:
        sizes = {"hidden_size": width, "intermediate_size": width * 27 // 10 // 64 * 64, "num_hidden_layers": layers}
        return transformers.LlamaConfig(**sizes, num_attention_heads=width // 128, vocab_size=32000)
    return transformers.GPT2Config(
        vocab_size=1031,
        n_positions=arguments.tokens,
        n_embd=width,
        n_layer=layers,
        n_head=8,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0),
    )
