"""GPT-2 in plain Flax NNX. It knows nothing of jaxops."""

import json

import jax
import jax.numpy as jnp
import model_files
from flax import nnx
from safetensors.numpy import load_file


class Attention(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.heads = heads
        self.c_attn = nnx.Linear(width, 3 * width, rngs=rngs)
        self.c_proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x):
        parts = jnp.unstack(self.c_attn(x).reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
        return self.c_proj(jax.nn.dot_product_attention(*parts, is_causal=True).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, width, rngs):
        self.c_fc = nnx.Linear(width, 4 * width, rngs=rngs)
        self.c_proj = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        return self.c_proj(nnx.gelu(self.c_fc(x)))


class Block(nnx.Module):
    def __init__(self, width, heads, epsilon, rngs):
        self.ln_1 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.attn = Attention(width, heads, rngs)
        self.ln_2 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.mlp = Mlp(width, rngs)

    def __call__(self, x):
        x += self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nnx.Module):
    def __init__(self, config, rngs):
        width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.longest = config["n_positions"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.h = nnx.List(
            Block(width, config["n_head"], epsilon, rngs) for _ in range(config["n_layer"])
        )
        self.ln_f = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)

    def output_layer(self, tokens):
        """The last hidden states, and the kernel that would turn them into logits."""
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.ln_f(x), self.wte.embedding[...].T

    def __call__(self, tokens):
        return jnp.matmul(*self.output_layer(tokens))


def load(name):
    """A pretrained model, from Hugging Face or a folder."""
    config = json.loads(model_files.find(name, "config.json").read_text())
    weights = load_file(model_files.find(name, "model.safetensors"))
    weights = {key.removeprefix("transformer."): w for key, w in weights.items()}
    model = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))
    for (*layer, kind), param in nnx.to_flat_state(nnx.state(model)):
        key = ".".join(map(str, [*layer, "bias" if kind == "bias" else "weight"]))
        param.set_value(jnp.asarray(weights[key]))
    return model
