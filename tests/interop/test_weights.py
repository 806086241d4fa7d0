"""Heddle against timm, transformers, safetensors and Fabric, on real files."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import timm
import torch
import torch.distributed.checkpoint
import transformers
import xxhash
from huggingface_hub import hf_hub_download
from programs import assert_within, run
from safetensors.torch import load_file, save_file

FIXTURE = Path(__file__).parents[1] / "checkpoint/fixtures/format-1"
GPT2 = "openai-community/gpt2"
TEXT = "The heddle lifts each warp thread in turn, so that the shuttle can carry the weft across the loom. "


def heddle_logits(task, weights, inputs, folder, **options):
    save_file({"input": inputs}, folder / "input.safetensors")
    run("interop_driver", task, weights, folder / "input.safetensors", folder / "logits.safetensors", **options)
    return load_file(folder / "logits.safetensors")["logits"]


@pytest.fixture
def gpt2():
    return transformers.GPT2LMHeadModel.from_pretrained(GPT2).eval()


@pytest.fixture
def tokens():
    return transformers.AutoTokenizer.from_pretrained(GPT2)(TEXT * 40, return_tensors="pt").input_ids


@torch.no_grad()
def test_resnet50_gives_timms_logits_from_safetensors_and_from_torch_save(tmp_path):
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    torch.save(model.state_dict(), tmp_path / "resnet50.pt")
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    for weights in (hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"), tmp_path / "resnet50.pt"):
        assert_within(heddle_logits("resnet50", weights, images, tmp_path), model(images), 1e-3)


@torch.no_grad()
def test_gpt2_gives_transformers_logits_from_one_file_and_from_shards(tmp_path, gpt2, tokens):
    ids = tokens[:, :16]
    expected = gpt2(ids).logits
    assert_within(heddle_logits("gpt2", hf_hub_download(GPT2, "model.safetensors"), ids, tmp_path), expected, 1e-3)
    gpt2.save_pretrained(tmp_path / "shards", max_shard_size="200MB")
    assert (tmp_path / "shards/model.safetensors.index.json").exists()
    assert_within(heddle_logits("gpt2", tmp_path / "shards", ids, tmp_path, devices=2, strategy="fsdp"), expected, 1e-3)


def as_transformers(weights):
    names = {"tokens": "wte", "positions": "wpe", "norm": "ln_f", "blocks": "h", "norm1": "ln_1", "norm2": "ln_2"}
    linear = {"qkv": "attn.c_attn", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
    return {
        ".".join((names | linear).get(part, part) for part in key.split(".")): (
            tensor.t() if key.split(".")[-2] in linear else tensor
        )
        for key, tensor in weights.items()
    }


@torch.no_grad()
def test_gpt2_fine_tunes_under_fsdp_and_its_export_gives_the_same_logits_in_python(tmp_path, gpt2, tokens):
    (tmp_path / "tokens").write_bytes(tokens.numpy().astype("<u2").tobytes())
    flags = "--tokens --context=32 --batch-size=1 --accumulate=1 --steps=4 --log-every=1 --learning-rate=1e-4"
    flags += " --sample-length=1 --save-every=4 --accelerator=cpu --devices=2 --strategy=fsdp"
    paths = [
        "--gpt2",
        hf_hub_download(GPT2, "model.safetensors"),
        "--checkpoints",
        tmp_path,
        "--export",
        tmp_path / "a.pt",
    ]
    output = run("gpt", tmp_path / "tokens", *flags.split(), *paths)
    losses = [float(loss) for loss in re.findall(r"  loss (\S+)", output)]
    print(losses)
    assert losses[-1] < losses[0] < 8

    ids = tokens[:, :16]
    before = gpt2(ids).logits
    expected = heddle_logits("gpt", tmp_path / "step-4", ids, tmp_path)
    assert (expected - before).abs().max() > 0.1
    run("heddle", "export", tmp_path / "step-4", tmp_path / "b.safetensors")
    for weights in (torch.load(tmp_path / "a.pt", weights_only=True, mmap=True), load_file(tmp_path / "b.safetensors")):
        gpt2.transformer.load_state_dict(as_transformers(weights))
        assert_within(gpt2(ids).logits, expected, 1e-3)


@pytest.mark.parametrize(("devices", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
@pytest.mark.parametrize("export", [None, "script", "trace"])
def test_ten_steps_match_fabrics(tmp_path, export, devices, strategy):
    torch.manual_seed(0)
    inputs, targets = torch.randn(10, 16, 8), torch.randint(4, (10, 16))
    torch.save({"inputs": inputs, "targets": targets}, tmp_path / "batches.pt")
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.LayerNorm(32), torch.nn.GELU(), torch.nn.Linear(32, 4))
    if export:
        (torch.jit.script(net) if export == "script" else torch.jit.trace(net, inputs[0])).save(tmp_path / "net.pt")
    model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), 0.01))
    fabric.save(tmp_path / "start.ckpt", {"model": model, "optimizer": optimizer, "step": 0})
    for batch, target in zip(inputs, targets, strict=True):
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.cross_entropy(model(batch), target))
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()

    files = [tmp_path / name for name in ("net.pt" if export else "start.ckpt", "batches.pt", "end.pt")]
    run("interop_driver", "script" if export else "train", *files, devices=devices, strategy=strategy)
    torch.testing.assert_close(torch.load(files[2], weights_only=True), dict(net.state_dict()), atol=1e-5, rtol=0)


def test_every_dtype_goes_from_python_and_back(tmp_path):
    names = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e4m3fn float8_e5m2"
    tensors = {name: torch.arange(6).view(2, 3).to(getattr(torch, name)).t() for name in names.split()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3)}
    torch.save(tensors, tmp_path / "in.pt")
    run("heddle", "export", tmp_path / "in.pt", tmp_path / "out.safetensors")
    run("heddle", "export", tmp_path / "out.safetensors", tmp_path / "out.pt")
    for loaded in (load_file(tmp_path / "out.safetensors"), torch.load(tmp_path / "out.pt", weights_only=True)):
        assert {key: (value.dtype, value.tolist()) for key, value in loaded.items()} == {
            key: (value.dtype, value.tolist()) for key, value in tensors.items()
        }


def test_a_distributed_checkpoint_is_read_after_the_command_that_heddle_names(tmp_path):
    weights = torch.nn.Linear(3, 2).state_dict()
    torch.distributed.checkpoint.save({"model": weights, "step": 3}, checkpoint_id=tmp_path / "run", no_dist=True)
    with pytest.raises(AssertionError) as refusal:
        run("heddle", "inspect", tmp_path / "run")
    command = re.search(r"Convert it first: python (.*)", str(refusal.value))[1]
    subprocess.run([sys.executable, *shlex.split(command)], cwd=tmp_path, check=True)
    run("heddle", "export", tmp_path / "converted.pt", tmp_path / "out.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), dict(weights), atol=0, rtol=0)


def test_the_format_page_is_enough_to_read_a_checkpoint(tmp_path):
    text = (FIXTURE / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(text[29:])
    for file in manifest["files"]:
        assert file["checksums"] == [xxhash.xxh3_64_hexdigest((FIXTURE / file["name"]).read_bytes())]
    files = [load_file(FIXTURE / file["name"]) for file in manifest["files"]]

    run("heddle", "export", FIXTURE, tmp_path / "model.pt")
    for name, expected in torch.load(tmp_path / "model.pt", weights_only=True).items():
        key = f"model/{name}"
        tensor = manifest["common"]["tensors"][key]
        whole = torch.zeros_like(expected)
        for part in tensor["parts"]:
            suffix = "" if part["shape"] == tensor["shape"] else "@" + ",".join(map(str, part["offset"]))
            box = tuple(slice(at, at + size) for at, size in zip(part["offset"], part["shape"], strict=True))
            whole[box] = files[part["file"]][key + suffix]
        assert torch.equal(whole, expected), name
