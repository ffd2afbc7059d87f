"""A Llama with a tied head in plain Flax NNX, computing in bfloat16. It knows nothing of jaxops."""

import json
import sys
from functools import partial

import jax
import jax.numpy as jnp
import model_files
from flax import nnx
from safetensors.flax import load_file

_linear = partial(nnx.Linear, use_bias=False, dtype=jnp.bfloat16)


def _norm(config, rngs):
    width, epsilon = config["hidden_size"], config["rms_norm_eps"]
    return nnx.RMSNorm(width, epsilon=epsilon, dtype=jnp.bfloat16, rngs=rngs)


def _rotated(x, base):
    """The rotary embedding of an array of shape `(batch, tokens, heads, features)`."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * base ** (-jnp.arange(half) / half)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config, rngs):
        width, self.base = config["hidden_size"], float(config["rope_theta"])
        self.size = width // config["num_attention_heads"]
        shared = self.size * config["num_key_value_heads"]
        self.q_proj = _linear(width, width, rngs=rngs)
        self.k_proj = _linear(width, shared, rngs=rngs)
        self.v_proj = _linear(width, shared, rngs=rngs)
        self.o_proj = _linear(width, width, rngs=rngs)

    def __call__(self, x):
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (layer(x).reshape(*x.shape[:2], -1, self.size) for layer in layers)
        q, k = _rotated(q, self.base), _rotated(k, self.base)
        return self.o_proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, config, rngs):
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.gate_proj = _linear(width, inner, rngs=rngs)
        self.up_proj = _linear(width, inner, rngs=rngs)
        self.down_proj = _linear(inner, width, rngs=rngs)

    def __call__(self, x):
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, config, rngs):
        self.input_layernorm = _norm(config, rngs)
        self.self_attn = Attention(config, rngs)
        self.post_attention_layernorm = _norm(config, rngs)
        self.mlp = Mlp(config, rngs)

    def __call__(self, x):
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """Its blocks are one module, whose parameters are stacked along a leading axis."""

    def __init__(self, config, rngs):
        self.longest, self.depth = config["max_position_embeddings"], config["num_hidden_layers"]
        sizes = config["vocab_size"], config["hidden_size"]
        self.embed_tokens = nnx.Embed(*sizes, dtype=jnp.bfloat16, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(self._keys())
        self.norm = _norm(config, rngs)

    def _keys(self, seed=0):
        return jax.random.split(jax.random.key(seed), self.depth)

    def add_lora(self, rank):
        """Gives the projections of the queries and the values a correction of low rank."""

        @nnx.vmap
        def corrected(layer, key):
            sizes = layer.in_features, rank, layer.out_features
            return nnx.LoRA(*sizes, base_module=layer, dtype=jnp.bfloat16, rngs=nnx.Rngs(key))

        attention = self.layers.self_attn
        attention.q_proj = corrected(attention.q_proj, self._keys(1))
        attention.v_proj = corrected(attention.v_proj, self._keys(2))

    def output_layer(self, tokens):
        """The last hidden states, and the kernel that would turn them into logits."""
        structure, stacked = nnx.split(self.layers)

        @jax.checkpoint
        def block(x, state):
            x = jax.lax.with_sharding_constraint(x, jax.P("data"))
            return nnx.merge(structure, state)(x), None

        x, _ = jax.lax.scan(block, self.embed_tokens(tokens), stacked)
        return self.norm(x), self.embed_tokens.embedding[...].astype(jnp.bfloat16).T


def load(name):
    """A pretrained model with float32 parameters, from Hugging Face or a folder."""
    config = json.loads(model_files.find(name, "config.json").read_text())
    usual = {"model_type": "llama", "tie_word_embeddings": True, "rope_scaling": None}
    if any(config.get(key) != value for key, value in usual.items()):
        sys.exit(f"this example needs a model whose config.json has {json.dumps(usual)}")
    weights = load_file(model_files.find(name, "model.safetensors"))
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    for (first, *rest, _), param in nnx.to_flat_state(nnx.state(model)):
        if first == "layers":
            keys = (".".join(["model.layers", str(i), *rest, "weight"]) for i in range(model.depth))
            value = jnp.stack([weights[key].T for key in keys])
        else:
            value = weights[f"model.{first}.weight"]
        param.set_value(value.astype(jnp.float32))
    return model
