"""Tiny models of transformers, with weights large enough for every part to show in the loss."""

import pytest
import torch

import op_by_op as kernels

VOCABULARY = 37


def decoder(family="Llama", device=None, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 24, "head_dim": 8,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 4
    return model.to(device or kernels.device())


def batch(samples=2, length=7, device=None):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(VOCABULARY, (samples, length), generator=generator)
    return tokens.to(device or kernels.device())
