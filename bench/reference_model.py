"""The model of the reference workload.

reference_model.h is its twin: from one seed both make the same weights, so they must construct
their layers in the same order.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256
SEQUENCE_TOKENS = 256
HEAD_WIDTH = 64


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        packed = self.qkv(self.attention_norm(x)).view(x.size(0), x.size(1), 3, -1, HEAD_WIDTH)
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).reshape_as(x))
        output: Tensor = x + self.contract(functional.gelu(self.expand(self.mlp_norm(x))))
        return output


class Model(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(*[Layer(width) for _ in range(layers)])
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, batch: Tensor) -> Tensor:
        """The loss of predicting each token of a [sequences, tokens] batch from those before it."""
        x = self.layers(self.embedding(batch[:, :-1]))
        logits = self.head(self.norm(x)).view(-1, VOCABULARY)
        return functional.cross_entropy(logits.to(torch.float32), batch[:, 1:].flatten())
