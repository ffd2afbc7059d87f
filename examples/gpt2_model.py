"""GPT-2 in plain Flax NNX. It knows nothing of jaxops."""

import jax
import jax.numpy as jnp
import model_files
from flax import nnx


class Attention(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.heads = heads
        self.c_attn = nnx.Linear(width, 3 * width, rngs=rngs)
        self.c_proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x):
        parts = jnp.unstack(self.c_attn(x).reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
        return self.c_proj(jax.nn.dot_product_attention(*parts, is_causal=True).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, width, inner, rngs):
        self.c_fc = nnx.Linear(width, inner, rngs=rngs)
        self.c_proj = nnx.Linear(inner, width, rngs=rngs)

    def __call__(self, x):
        return self.c_proj(nnx.gelu(self.c_fc(x)))


class Block(nnx.Module):
    def __init__(self, width, heads, inner, epsilon, rngs):
        self.ln_1 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.attn = Attention(width, heads, rngs)
        self.ln_2 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.mlp = Mlp(width, inner, rngs)

    def __call__(self, x):
        x += self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nnx.Module):
    def __init__(self, config, rngs):
        width, heads = config.size("n_embd", 768), config.size("n_head", 12)
        if width % heads:
            config.refuse("n_head", "a divisor of `n_embd`", heads)
        inner, epsilon = (
            config.size("n_inner", 4 * width),
            config.number("layer_norm_epsilon", 1e-5),
        )
        self.longest = config.size("n_positions", 1024)
        self.vocabulary = config.size("vocab_size", 50257)
        self.wte = nnx.Embed(self.vocabulary, width, rngs=rngs)
        self.wpe = nnx.Embed(self.longest, width, rngs=rngs)
        self.h = nnx.List(
            Block(width, heads, inner, epsilon, rngs) for _ in range(config.size("n_layer", 12))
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


def _refuse_other_models(config):
    config.require("model_type", "gpt2", default=None)
    config.require("tie_word_embeddings", True, default=True)
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", default="gelu_new")
    config.require("scale_attn_weights", True, default=True)
    config.require("scale_attn_by_inverse_layer_idx", False, default=False)
    config.require("add_cross_attention", False, default=False)
    # To transformers this is another name for `n_head`, which no weight's shape would reveal.
    heads = config.size("n_head", 12)
    config.require("num_attention_heads", heads, default=heads)


def load(name):
    """A pretrained model with float32 parameters, from Hugging Face or a folder."""
    config = model_files.Config(name)
    _refuse_other_models(config)
    model = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))
    weights = model_files.Weights(name, "transformer.")
    for (*layer, kind), param in nnx.to_flat_state(nnx.state(model)):
        key = ".".join(map(str, [*layer, "bias" if kind == "bias" else "weight"]))
        param.set_value(weights.take(key, param.shape))
    weights.take_tied_head(model.wte.embedding[...])
    weights.finish(".attn.bias", ".attn.masked_bias")  # the causal mask
    return model
