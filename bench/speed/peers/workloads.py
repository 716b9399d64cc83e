"""The modules of the benchmark, and their steps. Two processes that are given the same arguments hold the same bits."""

import math
from pathlib import Path

import torch
from torch import nn


def bits_of(module: nn.Module) -> list[torch.Tensor]:
    """Its parameters, or this rank's shards of them, as flat views of integers."""
    local = [each.to_local() if hasattr(each, "to_local") else each for each in module.parameters()]
    return [each.detach().view(-1).view({2: torch.int16, 4: torch.int32}[each.itemsize]) for each in local]


class RealSteps:
    """A Transformers model, and the files of make_steps.py."""

    def __init__(self, files: list[str]) -> None:
        from safetensors.torch import load_file
        from transformers import AutoConfig, AutoModelForCausalLM

        self.read = lambda step: load_file(files[step])
        config = AutoConfig.from_pretrained(Path(files[0]).parent)
        with torch.device("meta"):
            self.module = AutoModelForCausalLM.from_config(config, dtype=next(iter(self.read(0).values())).dtype)
        self.module.to_empty(device="cpu").tie_weights()
        self.move(0, 0)

    def move(self, start: int, end: int) -> None:
        """In place, as an optimizer writes."""
        step = self.read(end)
        for name, parameter in self.module.named_parameters():
            parameter.detach().copy_(step[name])


class SyntheticSteps:
    """The 291 tensors of Llama 2 7B in bf16, scaled. A step moves a random share of the elements by one unit."""

    def __init__(self, parameters: float, share: float, device: str) -> None:
        scale = math.sqrt(parameters / 6.738e9)
        width, inner, words = (round(size * scale) for size in (4096, 11008, 32000))
        self.share = share
        self.random = torch.Generator(device).manual_seed(0)

        def block(*shapes: tuple[int, ...]) -> nn.Module:
            module = nn.Module()
            for number, shape in enumerate(shapes):
                values = torch.empty(shape, device=device).normal_(std=0.02, generator=self.random)
                # A step must not take a value across zero, where its bits would wrap to NaN.
                values = values.where(values.abs() > 1e-20, 0.02)
                module.register_parameter(f"weight{number}", nn.Parameter(values.bfloat16()))
            return module

        layer = [(width, width)] * 4 + [(inner, width)] * 2 + [(width, inner)] + [(width,)] * 2
        blocks = [block((words, width)), *(block(*layer) for _ in range(32)), block((width,), (words, width))]
        self.module = nn.Sequential(*blocks)

    def move(self, start: int, end: int) -> None:
        for step in range(min(start, end), max(start, end)):
            self.random.manual_seed(step + 1)
            for bits in bits_of(self.module):
                gaps = torch.empty(int(1.1 * len(bits) * self.share) + 64, dtype=torch.int64, device=bits.device)
                positions = gaps.geometric_(self.share, generator=self.random).cumsum(0) - 1
                positions = positions[positions < len(bits)]
                units = torch.empty_like(positions, dtype=bits.dtype).random_(2, generator=self.random) * 2 - 1
                bits[positions] += units if end > start else -units
