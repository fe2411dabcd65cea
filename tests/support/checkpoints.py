"""Other weights for the real test model, and an adapter for it, made without torch."""

import json
import random
import shutil
from array import array

from tests.support import vllm


def write_other_weights(folder):
    """Two layers change places, which needs only a new header."""
    source = vllm.download(vllm.MODEL)
    folder.mkdir()
    shutil.copyfile(source / "config.json", folder / "config.json")
    with (source / "model.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name in [name for name in header if ".layers.3." in name]:
            other = name.replace(".layers.3.", ".layers.25.")
            header[name], header[other] = header[other], header[name]
        _write_tensors(folder / "model.safetensors", header, file.read())
    return folder


def write_adapter(folder, rank=8):
    """Random, on the first layers' attention."""
    width = json.loads((vllm.download(vllm.MODEL) / "config.json").read_text())["hidden_size"]
    rng, header, data = random.Random(0), {}, b""
    for layer in range(4):
        for part, shape in (("A", [rank, width]), ("B", [width, rank])):
            values = array("f", (rng.gauss(0, 0.3) for _ in range(rank * width))).tobytes()
            name = f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{part}.weight"
            place = [len(data), len(data) + len(values)]
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": place}
            data += values
    folder.mkdir()
    _write_tensors(folder / "adapter_model.safetensors", header, data)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _write_tensors(path, header, data):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, data])
