"""Real models through .pt2 files, in both directions."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from programs import assert_within, run
from torch.export import Dim
from torch.nn import functional

EXAMPLES = Path(__file__).parents[2] / "examples"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The heddle lifts each warp thread in turn, so that the shuttle can pass.", "A loom holds the warp taut."]


def text_batch(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return batch.input_ids, batch.attention_mask


def language_model(name, kind, **config):
    model = kind.from_pretrained(name, dtype=torch.float32, **config)
    ids, mask = text_batch(name)
    return model, {"input_ids": ids, "attention_mask": mask}, ids.roll(-1, 1)


def t5():
    model, inputs, targets = language_model(
        "google-t5/t5-small", transformers.T5ForConditionalGeneration, use_cache=False
    )
    return model, inputs | {"decoder_input_ids": model._shift_right(targets[:, :6])}, targets[:, :6].clone()


def llama_with_adapters():
    model, inputs, targets = language_model(LLAMA, transformers.AutoModelForCausalLM, use_cache=False)
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, init_lora_weights="gaussian")
    return peft.get_peft_model(model, config), inputs, targets


def image_model(model, argument):
    return model, {argument: torch.randn(2, 3, 224, 224)}, torch.tensor([3, 700])


# Each with a rate at which a step changes the loss by far more than the tolerance.
MODELS = {
    "distilgpt2": (
        lambda: language_model("distilbert/distilgpt2", transformers.AutoModelForCausalLM, use_cache=False),
        1e-3,
    ),
    "distilbert": (
        lambda: language_model("distilbert/distilbert-base-uncased", transformers.AutoModelForMaskedLM),
        1e-3,
    ),
    "vit": (
        lambda: image_model(
            transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"), "pixel_values"
        ),
        1e-3,
    ),
    "resnet18": (lambda: image_model(timm.create_model("resnet18.a1_in1k", pretrained=True), "x"), 1e-3),
    "t5": (t5, 1e-2),
    "llama": (llama_with_adapters, 5e-3),
}


def logits_of(model, inputs):
    output = model(**inputs)
    return getattr(output, "logits", output)


def train_in_python(model, inputs, targets, rate, ranks):
    """What exported_driver does, with the ranks one after the other. Buffers end as rank 0's."""

    def evaluate():
        with torch.no_grad():
            return logits_of(model.eval(), {name: tensor[:1] for name, tensor in inputs.items()})

    before, losses = evaluate(), torch.zeros(3)
    optimizer = torch.optim.SGD(model.train().parameters(), rate)
    for step in range(3):
        optimizer.zero_grad()
        buffers = [buffer.clone() for buffer in model.buffers()]
        for rank in reversed(range(ranks)):
            for buffer, old in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(old)
            torch.manual_seed(10 * step + rank)
            logits = logits_of(model, {name: tensor.chunk(ranks)[rank] for name, tensor in inputs.items()})
            loss = functional.cross_entropy(logits.flatten(0, -2), targets.chunk(ranks)[rank].flatten()) / ranks
            loss.backward()
            losses[step] += loss.detach()
        optimizer.step()
    return {"before": before, "losses": losses, "after": evaluate()}


@pytest.fixture
def one_thread(monkeypatch):
    """In Python and in each rank. Sums round by the number of threads, and training magnifies that."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_gives_pythons_logits_and_losses(tmp_path, name):
    torch.manual_seed(0)
    load, rate = MODELS[name]
    model, inputs, targets = load()
    # The export has other sizes than the run.
    samples = {key: x[[0, 1, 0]] if x.is_floating_point() else x[[0, 1, 0], :5] for key, x in inputs.items()}
    shapes = {key: {0: Dim.AUTO} if x.is_floating_point() else {0: Dim.AUTO, 1: Dim.AUTO} for key, x in inputs.items()}
    torch.export.save(torch.export.export(model.train(), (), samples, dynamic_shapes=shapes), tmp_path / "model.pt2")
    torch.save((*inputs.values(), targets), tmp_path / "inputs.pt")
    files = [tmp_path / file for file in ("model.pt2", "inputs.pt", "out.pt")]
    for devices, strategy in ((1, "ddp"), (2, "fsdp")):
        expected = train_in_python(copy.deepcopy(model), inputs, targets, rate, devices)
        run("exported_driver", "train", *files, rate, devices=devices, strategy=strategy)
        found = torch.load(files[2], weights_only=True)
        print(name, devices, expected["losses"].tolist())
        assert (expected["after"] - expected["before"]).abs().max() > 0.1
        for key, tensor in expected.items():
            assert_within(found[key], tensor, 1e-3)
    files[0].unlink()


def exported_by_heddle(task, inputs, folder, *arguments, **options):
    torch.save(inputs, folder / "inputs.pt")
    run("exported_driver", task, folder / "out.pt2", folder / "inputs.pt", folder / "out.pt", *arguments, **options)
    return torch.export.load(folder / "out.pt2"), torch.load(folder / "out.pt", weights_only=True)["logits"]


@torch.no_grad()
def test_the_resnet50_example_runs_in_python(tmp_path):
    images = (torch.randn(2, 3, 224, 224), torch.randn(2, 3, 224, 224))
    weights = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    program, logits = exported_by_heddle("resnet50", images, tmp_path, weights)
    assert_within(program.module()(images[1]), logits, 1e-4)
    original = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    assert_within(logits, original(images[1]), 1e-3)
    original.load_state_dict(program.state_dict)


@torch.no_grad()
def test_the_gpt_example_runs_in_python_and_through_aotinductor(tmp_path):
    ids = (torch.randint(256, (2, 16)), torch.randint(256, (2, 16)))
    program, logits = exported_by_heddle("gpt", ids, tmp_path, devices=2, strategy="fsdp")
    assert_within(program.module()(ids[1]), logits, 1e-4)
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "compiled.pt2"))
    assert_within(torch._inductor.aoti_load_package(package)(ids[1]), logits, 1e-4)
    with pytest.raises(AssertionError, match="AOTInductor"):
        run("exported_driver", "train", package)


@torch.no_grad()
def test_an_imported_model_goes_back(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4, use_cache=False
    )
    model = transformers.LlamaForCausalLM(config)
    ids = (torch.randint(50, (2, 9)), torch.randint(50, (2, 9)))
    torch.export.save(torch.export.export(model, ids[:1]), tmp_path / "in.pt2")
    program, _ = exported_by_heddle("again", ids, tmp_path, tmp_path / "in.pt2")
    assert_within(program.module()(ids[1])["logits"], model(ids[1]).logits, 1e-5)


def test_structures_constants_and_training_mode_reach_python(tmp_path):
    run("exported_driver", "structured", tmp_path / "out.pt2")
    program = torch.export.load(tmp_path / "out.pt2")
    (sample, scale, on), _ = program.example_inputs
    assert (sample[1][0].shape, scale, on) == ((2, 3), 2.5, True)
    plain = torch.nn.ModuleDict({"layer": torch.nn.Linear(3, 3), "norm": torch.nn.BatchNorm1d(3)})
    plain.load_state_dict(program.state_dict)
    first, second, module = torch.randn(2, 3), torch.randn(2, 3), program.module()
    named, chunks = module((first, [second]), 2.5, True)
    y = plain.norm(plain.layer(first + second)) * 2.5 + torch.tensor([[1.0, 0, 0], [2, 0, 0]])
    torch.testing.assert_close((named, chunks), ({"picked": y[:, [2, 0]], "y": y}, list(y.amax(1).chunk(2))))
    torch.testing.assert_close(module.state_dict(), plain.state_dict())
    (named["y"][0].sum() + y[0].sum()).backward()
    torch.testing.assert_close(module.norm.weight.grad, plain.norm.weight.grad)


@pytest.mark.parametrize("flags", [["--lora", "4"], []], ids=["lora", "full"])
def test_the_finetune_example_resumes_and_python_confirms_its_loss(tmp_path, flags):
    def python(script, *arguments):
        command = [sys.executable, EXAMPLES / script, "distilbert/distilgpt2", *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    python("finetune_export.py", EXAMPLES / "alice.txt", tmp_path, "--context=24", *flags)
    flags = ["--accelerator=cpu", "--devices=2", "--strategy=fsdp", "--steps=3", "--batch-size=4", "--save-every=2"]
    whole = run("finetune", tmp_path, *flags, "--checkpoints", tmp_path / "run")
    resumed = run("finetune", tmp_path, *flags, "--checkpoints", tmp_path / "run", "--recompute")
    assert "resumed" in resumed
    assert resumed.splitlines()[-3:] == whole.splitlines()[-3:]
    in_python = re.findall(r"\d\.\d+", python("finetune_check.py", tmp_path))
    in_cpp = re.findall(r"held-out loss (\S+)", whole)
    assert list(map(float, in_cpp)) == pytest.approx(list(map(float, in_python)), abs=2e-4)
