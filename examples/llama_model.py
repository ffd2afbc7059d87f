"""A Llama with a tied head in plain Flax NNX, computing in bfloat16. It knows nothing of jaxops."""

from functools import partial

import jax
import jax.numpy as jnp
import model_files
from flax import nnx

_linear = partial(nnx.Linear, use_bias=False, dtype=jnp.bfloat16)


def _width(config):
    return config.size("hidden_size", 4096)


def _rope_base(config):
    """transformers 5 keeps it in `rope_parameters`, and earlier versions at the top."""
    base = config.number("rope_theta", 10000)
    for group in ("rope_parameters", "rope_scaling"):
        base = config.number(f"{group}.rope_theta", base)
    return float(base)


def _norm(config, rngs):
    epsilon = config.number("rms_norm_eps", 1e-6)
    return nnx.RMSNorm(_width(config), epsilon=epsilon, dtype=jnp.bfloat16, rngs=rngs)


def _rotated(x, base):
    """The rotary embedding of an array of shape `(batch, tokens, heads, features)`."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * base ** (-jnp.arange(half) / half)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config, rngs):
        width, heads = _width(config), config.size("num_attention_heads", 32)
        self.size, self.base = config.size("head_dim", width // heads), _rope_base(config)
        shared = self.size * config.size("num_key_value_heads", heads)
        self.q_proj = _linear(width, self.size * heads, rngs=rngs)
        self.k_proj = _linear(width, shared, rngs=rngs)
        self.v_proj = _linear(width, shared, rngs=rngs)
        self.o_proj = _linear(self.size * heads, width, rngs=rngs)

    def __call__(self, x):
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (layer(x).reshape(*x.shape[:2], -1, self.size) for layer in layers)
        q, k = _rotated(q, self.base), _rotated(k, self.base)
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(y.reshape(*x.shape[:2], -1))


class Mlp(nnx.Module):
    def __init__(self, config, rngs):
        width, inner = _width(config), config.size("intermediate_size", 11008)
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
        self.longest = config.size("max_position_embeddings", 2048)
        self.depth = config.size("num_hidden_layers", 32)
        self.vocabulary = config.size("vocab_size", 32000)
        sizes = self.vocabulary, _width(config)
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


def _refuse_other_models(config):
    config.require("model_type", "llama", default=None)
    config.require("tie_word_embeddings", True, default=False)
    config.require("hidden_act", "silu", "swish", default="silu")
    for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
        config.require(key, False, default=False)
    for group in ("", "rope_parameters.", "rope_scaling."):
        config.require(f"{group}partial_rotary_factor", 1, default=1)
        for key in ("rope_type", "type"):
            config.require(group + key, "default", default="default")


def load(name):
    """A pretrained model with float32 parameters, from Hugging Face or a folder."""
    config = model_files.Config(name)
    _refuse_other_models(config)
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    weights = model_files.Weights(name, "model.")
    for (first, *rest, _), param in nnx.to_flat_state(nnx.state(model)):
        if first == "layers":
            keys = (".".join(["layers", str(i), *rest, "weight"]) for i in range(model.depth))
            value = jnp.stack([weights.take(key, param.shape[:0:-1]).T for key in keys])
        else:
            value = weights.take(f"{first}.weight", param.shape)
        param.set_value(value)
    weights.take_tied_head(model.embed_tokens.embedding[...])
    weights.finish(".rotary_emb.inv_freq")
    return model
