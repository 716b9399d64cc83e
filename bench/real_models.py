"""Downloads six models, and checks that a mirror and a following module give the publisher's outputs.

Each is published as it was downloaded, then after a change as an object, then after another as a saved folder.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from mirrored_mesh import mirrored_mesh
from sentence_transformers import SentenceTransformer

IDS = torch.tensor([[15, 262, 1049, 37, 5]])


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


MODELS: dict[str, tuple[Callable[[str], Any], Callable[[Any], torch.Tensor]]] = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM.from_pretrained, lambda model: model(IDS).logits),
    "google-t5/t5-small": (
        transformers.AutoModelForSeq2SeqLM.from_pretrained,
        lambda model: model(IDS, decoder_input_ids=IDS).logits,
    ),
    "sentence-transformers/all-MiniLM-L6-v2": (
        lambda path: SentenceTransformer(path, device="cpu"),
        lambda model: model.encode(["The weights arrive whole."], convert_to_tensor=True),
    ),
    "facebook/dinov2-small": (transformers.AutoModel.from_pretrained, lambda model: model(noise(1, 3, 56, 56))[0]),
    "facebook/detr-resnet-50": (
        transformers.AutoModelForObjectDetection.from_pretrained,
        lambda model: model(noise(1, 3, 64, 64)).logits,
    ),
    "openai/whisper-tiny": (
        transformers.AutoModelForSpeechSeq2Seq.from_pretrained,
        lambda model: model(noise(1, 80, 3000), decoder_input_ids=IDS).logits,
    ),
}


def change(model: Any) -> None:
    for parameter in model.parameters():
        parameter[torch.rand(parameter.shape) < 0.01] *= 1.01


@torch.no_grad()
def check(repository: str) -> bool:
    load, run = MODELS[repository]
    other_formats = ["*.bin", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.onnx", "onnx/*", "openvino/*", "coreml/*"]
    download = Path(snapshot_download(repository, ignore_patterns=other_formats))
    trainer, served = load(str(download)).eval(), load(str(download)).eval()
    change(served)
    results = []
    with mirrored_mesh() as mesh, tempfile.TemporaryDirectory() as saved:

        def compare(label: str, mirror: Path) -> None:
            with follower.read() as version:
                expected = run(trainer)
                results.extend(torch.equal(expected, run(model)) for model in (load(str(mirror)).eval(), served))
            print(f"{repository}, {label}: mirror {results[-2]}, module {results[-1]}, {version.bytes:,} bytes")

        mirror = mesh.publish("m", download)
        follower = mesh.reader.follow("m", served)
        compare("as downloaded", mirror)
        change(trainer)
        compare("as an object", mesh.publish("m", trainer))
        change(trainer)
        trainer.save_pretrained(saved)
        # A download may hold tensors, or have names, that the library no longer saves.
        compare("as a saved folder", mesh.publish("m", Path(saved), "--new-layout"))
    return all(results)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    outcomes = [check(repository) for repository in sys.argv[1:] or MODELS]
    sys.exit(0 if all(outcomes) else 1)
