"""Teach a transformer block, written in core ops, to reverse sequences, clipping per-example gradients."""

import numpy as np
from options import check, run

import pullback as pb

TOKENS, LENGTH, WIDTH, HEADS = 8, 6, 32, 4
SHAPES = {
    "embed": (TOKENS, WIDTH),
    "position": (LENGTH, WIDTH),
    "qkv": (WIDTH, 3, HEADS, WIDTH // HEADS),
    "mix": (WIDTH, WIDTH),
    "up": (WIDTH, 2 * WIDTH),
    "down": (2 * WIDTH, WIDTH),
    "read": (WIDTH, TOKENS),
}


def logits(p, tokens):
    x = p["embed"][tokens] + p["position"]
    q, k, v = pb.einsum("td,dchk->cthk", pb.nn.layer_norm(x), p["qkv"])
    weights = pb.nn.softmax(pb.einsum("thk,shk->hts", q, k) / (WIDTH // HEADS) ** 0.5)
    x = x + pb.einsum("hts,shk->thk", weights, v).reshape(LENGTH, WIDTH) @ p["mix"]
    x = x + pb.nn.gelu(pb.nn.layer_norm(x) @ p["up"]) @ p["down"]
    return pb.nn.layer_norm(x) @ p["read"]


def loss(p, tokens):
    return -pb.mean(pb.nn.log_softmax(logits(p, tokens))[pb.arange(LENGTH), tokens[::-1]])


per_example = pb.vmap(pb.value_and_grad(loss), in_axes=(None, 0))


def clipped(gradient):
    return pb.tree.map(lambda g: g / pb.maximum(1, pb.linalg.norm(pb.tree.ravel(gradient)[0])), gradient)


@pb.jit
def step(p, batch):
    losses, gradients = per_example(p, batch)
    return pb.tree.map(lambda w, g: w - 0.5 * pb.mean(g, axis=0), p, pb.vmap(clipped)(gradients)), pb.mean(
        losses
    )


def main(options):
    rng = np.random.default_rng(0)
    p = {name: pb.asarray(rng.standard_normal(shape) / shape[0] ** 0.5) for name, shape in SHAPES.items()}
    batch = pb.asarray(rng.integers(TOKENS, size=(4, LENGTH)))
    nudge = np.zeros(SHAPES["qkv"])
    nudge[0, 0, 0, 0] = 1e-6
    above, below = (float(loss(p | {"qkv": p["qkv"] + pb.asarray(d)}, batch[2])) for d in (nudge, -nudge))
    entry = float(per_example(p, batch)[1]["qkv"][2, 0, 0, 0, 0])
    check("one example's gradient, against differences", entry, (above - below) / 2e-6, 1e-8)

    for i in range(301 if options.small else 1001):
        p, value = step(p, pb.asarray(rng.integers(TOKENS, size=(32, LENGTH))))
        if i % 100 == 0:
            print(f"step {i}: loss {float(value):.4f}")
    fresh = pb.asarray(rng.integers(TOKENS, size=(256, LENGTH)))
    guesses = pb.argmax(pb.vmap(logits, in_axes=(None, 0))(p, fresh), axis=-1)
    check("accuracy on new sequences", float(pb.mean(guesses == fresh[:, ::-1])), 1, 0.01)


if __name__ == "__main__":
    run(main)
