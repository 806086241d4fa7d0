"""Exports a causal language model from Hugging Face, and tokenises a text, for the finetune program. Run it once."""

import argparse
import re
from pathlib import Path

import peft
import torch
import transformers

END_OF_PASSAGE = -1
HELD_OUT_EVERY = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="its name at huggingface.co, or its folder")
    parser.add_argument("text", type=Path, help="UTF-8, with empty lines between its paragraphs")
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="add adapters; default: train all weights")
    parser.add_argument("--context", type=int, default=96, help="tokens in the longest passage; default: 96")
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "bfloat16"], help="of the model's own weights"
    )
    arguments = parser.parse_args()
    if arguments.context < 3:
        parser.error("--context must be at least 3")
    return arguments


def write_tokens(name: str, text: Path, context: int, folder: Path) -> None:
    """Each paragraph is a passage, or several if it is long. The files hold little-endian int32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", text.read_text(encoding="utf-8-sig"))]
    pieces = (ids[at : at + context] for ids in tokenizer(paragraphs).input_ids for at in range(0, len(ids), context))
    passages = [[*ids, END_OF_PASSAGE] for ids in pieces if len(ids) > 1]
    if len(passages) < HELD_OUT_EVERY:
        raise SystemExit(f"{text} has {len(passages)} passages, and it takes {HELD_OUT_EVERY} to hold one out.")
    held_out = passages[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    del passages[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    for file, part in (("train.tokens", passages), ("held_out.tokens", held_out)):
        torch.tensor([token for ids in part for token in ids]).numpy().astype("<i4").tofile(folder / file)


def load_model(name: str, dtype: str, lora: int) -> torch.nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    model.config.use_cache = False  # Training needs no cache, and the logits are then the only output.
    if lora:
        torch.manual_seed(0)
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=lora, lora_alpha=2 * lora, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    return model.train()  # An export has only the dropout of the mode that it is made in.


def main() -> None:
    arguments = parse_arguments()
    folder = arguments.folder
    if any((folder / "tuned").glob("*.safetensors")):
        raise SystemExit(f"{folder / 'tuned'} holds the result of an earlier run. Move it, or choose another folder.")
    (folder / "tuned/adapter_config.json").unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    write_tokens(arguments.model, arguments.text, arguments.context, folder)
    model = load_model(arguments.model, arguments.dtype, arguments.lora)
    # C++ adds the weights to this folder, and from_pretrained then loads it.
    (model.peft_config["default"] if arguments.lora else model.config).save_pretrained(folder / "tuned")
    (folder / "blocks.txt").write_text("\n".join(sorted(model._no_split_modules or [])) + "\n")

    ids, mask = (torch.ones(2, 3, dtype=torch.long) for _ in range(2))
    sizes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    inputs = {"input_ids": ids, "attention_mask": mask}
    program = torch.export.export(model, (), inputs, dynamic_shapes=dict.fromkeys(inputs, sizes))
    torch.export.save(program, folder / "model.pt2")


if __name__ == "__main__":
    main()
