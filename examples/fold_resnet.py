"""Folds the batch norms of a pretrained ResNet-18 into its convolutions, and compares logits."""

import argparse
import sys
from functools import partial

import jax
import jax.numpy as jnp
import model_files
import numpy as np
from jax import lax
from sklearn.datasets import load_sample_images

import jaxops

TOLERANCE = 1e-4


def convolve(x, kernel, stride):
    padding = [(kernel.shape[-1] // 2,) * 2] * 2
    return lax.conv(x, kernel, (stride, stride), padding, precision="highest")


def kernel_shapes():
    """The convolutions of a ResNet-18, by their names."""
    shapes = {"conv1": (64, 3, 7, 7)}
    for stage, (before, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        shapes[f"layer{stage}.0.conv1"] = (width, before, 3, 3)
        for name in ("0.conv2", "1.conv1", "1.conv2"):
            shapes[f"layer{stage}.{name}"] = (width, width, 3, 3)
        if stage > 1:
            shapes[f"layer{stage}.0.downsample.0"] = (width, before, 1, 1)
    return shapes


def batch_norm_keys(convolution):
    """The scale, bias, mean and variance of the batch norm that follows a convolution."""
    layer = convolution.replace("conv", "bn").replace("downsample.0", "downsample.1")
    return [f"{layer}.{p}" for p in ("weight", "bias", "running_mean", "running_var")]


def batch_norm_of(weights, convolution):
    return [weights[key] for key in batch_norm_keys(convolution)]


def load(model):
    """The weights of a ResNet-18. Those of a deeper one are refused."""
    stored = model_files.Weights(model)
    classes = len(stored.left.get("fc.bias", ()))
    shapes = {"fc.weight": (classes, 512), "fc.bias": (classes,)}
    for name, shape in kernel_shapes().items():
        shapes |= {f"{name}.weight": shape} | dict.fromkeys(batch_norm_keys(name), shape[:1])
    weights = {key: stored.take(key, shape) for key, shape in shapes.items()}
    stored.finish(".num_batches_tracked")
    return weights


def with_batch_norm(weights, name, x, stride):
    x = convolve(x, weights[f"{name}.weight"], stride)
    return jaxops.batch_norm_inference(x, *batch_norm_of(weights, name))


def with_bias(weights, name, x, stride):
    return convolve(x, weights[f"{name}.weight"], stride) + weights[f"{name}.bias"][:, None, None]


def fold(weights, convolutions):
    folded = {name: weights[name] for name in ("fc.weight", "fc.bias")}
    for name in convolutions:
        folded[f"{name}.weight"], folded[f"{name}.bias"] = jaxops.fold_batch_norm(
            weights[f"{name}.weight"], None, *batch_norm_of(weights, name), out_axis=0
        )
    return folded


@partial(jax.jit, static_argnums=0)
def resnet18(layer, weights, x):
    layer = partial(layer, weights)
    x = jax.nn.relu(layer("conv1", x, 2))
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for stage in range(1, 5):
        for block in range(2):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = layer(f"{name}.conv2", jax.nn.relu(layer(f"{name}.conv1", x, stride)), 1)
            x = jax.nn.relu(y + (x if stride == 1 else layer(f"{name}.downsample.0", x, stride)))
    return (
        jnp.matmul(x.mean((2, 3)), weights["fc.weight"].T, precision="highest") + weights["fc.bias"]
    )


def photographs():
    """scikit-learn's two sample photographs, cropped and standardised as for ImageNet."""
    images = np.stack(load_sample_images().images)[:, :, 106:533] / np.float32(255)
    images = jax.image.resize(images, (2, 224, 224, 3), "cubic")
    images = (images - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225])
    return images.transpose(0, 3, 1, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="timm/resnet18.a1_in1k",
        help="a ResNet-18 on Hugging Face, or a folder with its model.safetensors",
    )
    weights, convolutions = load(parser.parse_args().model), list(kernel_shapes())
    smallest = min(batch_norm_of(weights, name)[-1].min() for name in convolutions)
    print(f"{len(convolutions)} batch norms; the smallest running variance is {smallest:.0e}")

    images = photographs()
    before = resnet18(with_batch_norm, weights, images)
    after = resnet18(with_bias, fold(weights, convolutions), images)
    print(f"ImageNet classes before folding: {before.argmax(-1)}, after: {after.argmax(-1)}")
    difference = jnp.abs(after - before).max()
    print(f"largest difference between the logits: {difference:.1e}")
    if not difference <= TOLERANCE:
        sys.exit(f"the logits differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
