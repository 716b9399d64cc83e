"""Fine-tunes a language model and saves consecutive steps, as the benchmarks' workload.

python bench/make_steps.py .cache/steps/bf16-3e-6 --lr 3e-6 --dtype bf16 --steps 10
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Save consecutive AdamW steps of a language model.")
    parser.add_argument("out", type=Path, help="the folder for step-00.safetensors, step-01...")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=3e-6)
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        default="bf16",
        help="of the files; training is in f32",
    )
    parser.add_argument("--steps", type=int, default=10, help="how many files to save")
    parser.add_argument("--warm-up", type=int, default=8, help="unsaved steps that fill Adam's state")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=96, help="per sequence")
    return parser.parse_args()


def text_tokens(model: str) -> torch.Tensor:
    """Python's own help topics: real prose that needs no download."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = "\n".join(topics[name] for name in sorted(topics))
    return torch.tensor(tokenizer(text, verbose=False)["input_ids"])


def save(model: torch.nn.Module, dtype: torch.dtype, path: Path) -> None:
    # named_parameters lists the tied output layer once, as the model's own files do.
    tensors = {name: value.detach().to(dtype).contiguous() for name, value in model.named_parameters()}
    partial = path.with_suffix(".partial")
    save_file(tensors, partial, metadata={"format": "pt"})
    partial.replace(path)


def fill_low_bits(model: torch.nn.Module) -> None:
    """A download may be bf16. A long run leaves its f32 weights anywhere between bf16 values, so more of them cross."""
    for parameter in model.parameters():
        bits = parameter.detach().view(torch.int32)
        bits += torch.randint_like(bits, -0x7FFF, 0x8000) * (parameter != 0)


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    tokens = text_tokens(arguments.model)
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(arguments.model)
    fill_low_bits(model.float().train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, fused=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    model.config.save_pretrained(arguments.out)

    for step in range(-arguments.warm_up, arguments.steps):
        starts = torch.randint(len(tokens) - arguments.tokens, (arguments.batch,)).tolist()
        batch = torch.stack([tokens[start : start + arguments.tokens] for start in starts])
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= 0:
            path = arguments.out / f"step-{step:02}.safetensors"
            save(model, DTYPES[arguments.dtype], path)
            print(f"{path}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
