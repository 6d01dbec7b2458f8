"""Small models, and their shards as NumPy cuts them. The safetensors library reads and writes the files."""

import itertools
import json
import math
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
from files import assert_same_bits

DTYPES = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I8": np.int8,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "I16": np.int16,
    "U16": np.uint16,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "I32": np.int32,
    "U32": np.uint32,
    "F32": np.float32,
    "C64": np.complex64,
    "F64": np.float64,
    "I64": np.int64,
    "U64": np.uint64,
}
PACKED = {
    "F4": (4, ml_dtypes.float4_e2m1fn),
    "F6_E2M3": (6, ml_dtypes.float6_e2m3fn),
    "F6_E3M2": (6, ml_dtypes.float6_e3m2fn),
}


def random_bits(shape, dtype, seed=0):
    """Return an array of random bits, which includes NaNs with payloads."""
    data = np.random.default_rng(seed).bytes(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def write(path, tensors, metadata=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    arrays = {name: np.array(array, order="C") for name, array in tensors.items()}
    specs = {
        name: safetensors.TensorSpec(
            dtype=a.dtype.name, shape=a.shape, data_ptr=a.ctypes.data, data_len=a.nbytes
        )
        for name, a in arrays.items()
    }
    Path(path).write_bytes(safetensors.serialize(specs, metadata))


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_packed(path, code, values):
    """Write packed values by hand, as the library can't write 6 bits. `values` has one in each byte."""
    bits = np.unpackbits(
        values.view(np.uint8).reshape(-1, 1), axis=1, count=PACKED[code][0], bitorder="little"
    )
    data = np.packbits(bits, bitorder="little").tobytes()
    write_raw(path, {"w": {"dtype": code, "shape": values.shape, "data_offsets": [0, len(data)]}}, data)


def packed_values(shape, code):
    bits, dtype = PACKED[code]
    return (random_bits(shape, np.uint8) >> (8 - bits)).view(dtype)


def read(path):
    return {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(Path(path).read_bytes())
    }


def metadata_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def assert_same_tensors(found, expected):
    assert sorted(found) == sorted(expected)
    for name in expected:
        assert_same_bits(found[name], expected[name])


def contents(folder):
    """Return the bytes of every file under a folder, hidden ones included."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def filled(shapes, dtype):
    return {name: random_bits(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}


def llama(heads=12, kv_heads=2, layers=3, tied=False, dtype=ml_dtypes.bfloat16, vocabulary=37):
    """Return the tensors and the config of a small Llama."""
    hidden, inner, size = 7, 23, 3
    layer = {
        "self_attn.q_proj.weight": (heads * size, hidden),
        "self_attn.k_proj.weight": (kv_heads * size, hidden),
        "self_attn.k_proj.bias": (kv_heads * size,),
        "self_attn.v_proj.weight": (kv_heads * size, hidden),
        "self_attn.o_proj.weight": (hidden, heads * size),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }
    shapes = {f"model.layers.{at}.{name}": shape for at in range(layers) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    shapes |= {} if tied else {"lm_head.weight": (vocabulary, hidden)}
    config = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": layers}
    return filled(shapes, dtype), config | {"tie_word_embeddings": tied}


def gpt2(prefix="transformer.", heads=6, layers=3):
    hidden = heads * 2
    layer = {"attn.c_attn": (hidden, 3 * hidden), "attn.c_proj": (hidden, hidden), "ln_1": (hidden,)}
    layer |= {"mlp.c_fc": (hidden, 29), "mlp.c_proj": (29, hidden), "ln_2": (hidden,)}
    weights = {f"h.{at}.{name}": shape for at in range(layers) for name, shape in layer.items()}
    weights["ln_f"] = (hidden,)
    shapes = {"wte.weight": (31, hidden), "wpe.weight": (5, hidden), "h.0.attn.bias": (1, 1, 5, 5)}
    shapes |= {"h.0.attn.masked_bias": ()} | {f"{name}.weight": shape for name, shape in weights.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in weights.items()}
    tensors = filled({prefix + name: shape for name, shape in shapes.items()}, np.float32)
    return tensors, {"n_head": heads, "n_layer": layers}


def llama_shard(name, whole, config, at, count):
    if re.search("[kv]_proj", name) and count > (kv_heads := config["num_key_value_heads"]):
        first_query_head = at * config["num_attention_heads"] // count
        return np.split(whole, kv_heads)[first_query_head // (config["num_attention_heads"] // kv_heads)]
    if "norm" in name:
        return whole
    return np.array_split(whole, count, axis=1 if re.search("o_proj|down_proj", name) else 0)[at]


def gpt2_shard(name, whole, config, at, count):
    if "c_attn" in name:
        return np.concatenate([np.split(part, count, -1)[at] for part in np.split(whole, 3, -1)], -1)
    if "c_fc" in name:
        return np.array_split(whole, count, -1)[at]
    return np.array_split(whole, count)[at] if re.search("wte|c_proj.weight", name) else whole


def stages_of(name, tensors, config, count):
    if layer := re.search(r"\.(\d+)\.", name):
        blocks = np.array_split(range(config.get("n_layer") or config["num_hidden_layers"]), count)
        return [stage for stage, block in enumerate(blocks) if int(layer[1]) in block]
    if re.search("embed_tokens|wte", name):
        return [0] if "lm_head.weight" in tensors else [0, count - 1]
    return [0] if "wpe" in name else [count - 1]


def shards(tensors, config, pattern, mesh):
    """Return the path and the tensors of each expected file."""
    cut, mesh = gpt2_shard if "n_head" in config else llama_shard, {"tp": 1, "pp": 1} | (mesh or {})
    for coords in itertools.product(*map(range, mesh.values())):
        at = dict(zip(mesh, coords, strict=True))
        own = [name for name in tensors if at["pp"] in stages_of(name, tensors, config, mesh["pp"])]
        yield str(pattern).format(**at), {n: cut(n, tensors[n], config, at["tp"], mesh["tp"]) for n in own}


def pattern_in(folder, mesh, suffix=".safetensors"):
    return Path(folder, "_".join(["model", *(f"{axis}{{{axis}}}" for axis in mesh or ())]) + suffix)


def save_model(folder, tensors, config, mesh=None):
    for path, own in shards(tensors, config, pattern_in(folder, mesh), mesh):
        write(path, own, {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(config))
    return pattern_in(folder, mesh)


def assert_model(pattern, tensors, config, mesh=None):
    for path, expected in shards(tensors, config, pattern, mesh):
        assert_same_tensors(read(path), expected)
        assert metadata_of(path) == {"format": "pt"}
