"""The examples load the model that its files describe, or say why they cannot."""

import importlib
import json
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.helpers import close, mesh

for _needed in ("flax.nnx", "huggingface_hub", "safetensors", "tokenizers"):
    pytest.importorskip(_needed, exc_type=ImportError)

pytestmark = pytest.mark.usefixtures("quick_compile")

CONFIGS = {
    "gpt2": {"vocab_size": 4, "n_embd": 4, "n_head": 2, "n_inner": 6, "n_layer": 1},
    "llama": {
        "vocab_size": 4,
        "hidden_size": 4,
        "intermediate_size": 6,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 2.0},
        "tie_word_embeddings": True,
    },
}
_GPT2_LAYERS = {
    **dict.fromkeys(("h.0.ln_1", "h.0.ln_2", "ln_f"), (4,)),
    **{"h.0.attn.c_attn": (4, 12), "h.0.attn.c_proj": (4, 4)},
    **{"h.0.mlp.c_fc": (4, 6), "h.0.mlp.c_proj": (6, 4)},
}
_LLAMA_BLOCK = {
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (4,)),
    **dict.fromkeys(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), (8, 4)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (6, 4)),
    **{"self_attn.o_proj": (4, 8), "mlp.down_proj": (4, 6)},
}
SHAPES = {
    "gpt2": {"transformer.wte.weight": (4, 4), "transformer.wpe.weight": (1024, 4)}
    | {f"transformer.{name}.weight": shape for name, shape in _GPT2_LAYERS.items()}
    | {f"transformer.{name}.bias": shape[-1:] for name, shape in _GPT2_LAYERS.items()},
    "llama": {"model.embed_tokens.weight": (4, 4), "model.norm.weight": (4,)}
    | {f"model.layers.0.{name}.weight": shape for name, shape in _LLAMA_BLOCK.items()},
}
TOKENS = np.array([[0, 1, 2, 3, 1, 0]])
#: The last token's logits, from transformers 5.17 in float32.
LOGITS = {
    "gpt2": [1.58729, 1.773699, -0.682705, -0.590674],
    "llama": [-1.06771, -0.281085, -0.997509, -0.06281],
}


def _weight(name, shape):
    return np.float32(np.cos(np.arange(np.prod(shape)) ** 2 + zlib.crc32(name.encode()) % 97))


def _save(folder, kind, entries=(), weights=(), encoding="utf-8"):
    from safetensors.numpy import save_file

    config = {"model_type": kind, **CONFIGS[kind], **dict(entries)}
    (folder / "config.json").write_text(json.dumps(config), encoding)
    stored = {name: _weight(name, shape).reshape(shape) for name, shape in SHAPES[kind].items()}
    save_file(stored | dict(weights), folder / "model.safetensors")
    return str(folder)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "entries", "tolerance"),
    [
        ("gpt2", {}, 1e-5),
        ("llama", {}, 0.03),  # it computes in bfloat16
        ("llama", {"rope_parameters": None, "rope_theta": 2}, 0.03),
    ],
)
def test_the_logits_are_those_of_transformers(example, tmp_path, kind, entries, tolerance):
    model = example(f"{kind}_model").load(_save(tmp_path, kind, entries, encoding="utf-8-sig"))
    with jax.set_mesh(mesh(data=1)):
        hidden, kernel = jax.jit(model.output_layer)(TOKENS)
    close(hidden[0, -1] @ kernel, LOGITS[kind], 0, tolerance)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("gpt2", "model_type", "gpt_neo"),
        ("gpt2", "tie_word_embeddings", False),
        ("gpt2", "activation_function", "relu"),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "n_head", "2"),
        ("llama", "attention_bias", True),
        ("llama", "mlp_bias", True),
        ("llama", "hidden_act", "gelu"),
        ("llama", "rope_scaling", {"type": "linear", "factor": 2}),
        ("llama", "rope_parameters", {"rope_type": "llama3"}),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}),
    ],
)
def test_an_entry_that_is_not_implemented_is_named(example, tmp_path, kind, key, value):
    with pytest.raises(SystemExit, match=f"config.json: this example needs `{key}"):
        example(f"{kind}_model").load(_save(tmp_path, kind, {key: value}))


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("gpt2", "lm_head.weight", "lm_head.weight to equal"),
        ("gpt2", "transformer.h.1.ln_1.bias", "no place for, 1 in all: h.1.ln_1.bias"),
        ("llama", "model.layers.0.mlp.up_proj.bias", "no place for"),
        ("llama", "model.norm.weight", r"norm.weight must hold floats of shape \(4,\)"),
    ],
)
def test_a_weight_that_does_not_fit_is_named(example, tmp_path, kind, name, message):
    with pytest.raises(SystemExit, match=message):
        example(f"{kind}_model").load(_save(tmp_path, kind, (), {name: np.ones((4, 4), "f4")}))


def test_a_text_as_windows_saves_it(example, tmp_path):
    read_text, file = example("text_files").read_text, tmp_path / "text.txt"
    file.write_bytes("café\r\n".encode("utf-8-sig"))
    assert read_text(file) == "café\n"
    for stored in ("café".encode("cp1252"), "café".encode("utf-16"), "tea".encode("utf-16-le")):
        file.write_bytes(stored)
        with pytest.raises(SystemExit, match="must be saved as UTF-8"):
            read_text(file)


def _save_tokenizer(folder, words="abcd", encoding="utf-8", **settings):
    vocabulary = {word: i for i, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "a"}
    stored = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}} | settings
    (folder / "tokenizer.json").write_text(json.dumps(stored), encoding)


@pytest.fixture
def prepare(example, tmp_path, monkeypatch):
    """The one sequence that an example makes of a text of six tokens."""
    training, text = example("training"), tmp_path / "text.txt"
    text.write_text("b c d d c b")
    options = "--model", _save(tmp_path, "gpt2"), "--steps=1", "--batch=4", "--length=5"
    monkeypatch.setattr("sys.argv", ["example", str(text), *options])
    return lambda: training.prepare(training.options(""), example("gpt2_model").load)[2]


_TRUNCATION = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
_PADDING = {"strategy": {"Fixed": 64}, "direction": "Left", "pad_to_multiple_of": None}
_PADDING |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "a"}


@pytest.mark.parametrize(
    "settings", [{"truncation": _TRUNCATION}, {"padding": _PADDING}, {"encoding": "utf-8-sig"}]
)
def test_the_tokens_are_those_of_the_whole_text(prepare, tmp_path, settings):
    _save_tokenizer(tmp_path, **settings)
    assert prepare().tolist() == [[[1, 2, 3, 3, 2, 1]] * 4]


def test_a_tokenizer_that_cannot_be_used_is_named(prepare, tmp_path):
    for stored in (b"", b'{"model": ', b"{}", b"version https://git-lfs", "{}".encode("utf-16")):
        (tmp_path / "tokenizer.json").write_bytes(stored)
        with pytest.raises(SystemExit, match=r"tokenizer\.json (cannot be used|must be saved)"):
            prepare()
    _save_tokenizer(tmp_path, "aebcd")
    with pytest.raises(SystemExit, match=r"tokenizer\.json gives 'd' the id 4.* only 4 tokens"):
        prepare()
