"""Padding, ceil_mode and divisors of convolutions and pools, over seeded geometries."""

import itertools

import numpy as np
import pytest

from tests.onnx.models import Const, agree, assert_same, ints, noise, ours, peer, single

SEEDS = range(20)


def geometry(seed):
    """A generator, an image's shape, a window and its attributes; half the images are free."""
    rng = np.random.default_rng(seed)
    count = (1, 2, 2, 3)[seed % 4]
    taps, strides, dilations = (rng.integers(1, top, count) for top in (4, 4, 3))
    sizes = (taps - 1) * dilations + rng.integers(1, 7, count)
    pads = rng.integers(0, np.tile(taps, 2))
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    attributes = {name: values.tolist() for name, values in attributes.items()}
    return rng, sizes.tolist(), taps.tolist(), attributes | {"symbolic": seed % 3 == 0}


def same_pads(mode, totals):
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return small + large if mode == "SAME_UPPER" else large + small


def reaches(taps, attributes):
    return [(k - 1) * d + 1 for k, d in zip(taps, attributes["dilations"], strict=True)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_explicit_pads(kind, seed):
    rng, sizes, taps, attributes = geometry(seed)
    groups = int(rng.integers(1, 4))
    x, w = noise(rng, 2, 2 * groups, *sizes), noise(rng, 2 * groups, 2, *taps)
    if kind == "ConvTranspose":
        attributes["output_padding"] = rng.integers(0, attributes["strides"]).tolist()
    agree(*single(kind, x, Const(w), Const(noise(rng, 2 * groups)), group=groups, **attributes))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_counts_dilation(mode, seed):
    """ONNX Runtime refuses these, so it is given the pads that the standard's formula yields."""
    rng, sizes, taps, attributes = geometry(seed)
    x, w = noise(rng, 1, 2, *sizes), Const(noise(rng, 3, 2, *taps))
    totals = [
        max((-(-size // stride) - 1) * stride + reach - size, 0)
        for size, stride, reach in zip(
            sizes, attributes["strides"], reaches(taps, attributes), strict=True
        )
    ]
    want = peer(*single("Conv", x, w, **attributes | {"pads": same_pads(mode, totals)}))
    assert_same(ours(*single("Conv", x, w, **attributes | {"pads": None}, auto_pad=mode)), want)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_transposed_same_gives_size_times_stride(mode, seed):
    rng, sizes, taps, attributes = geometry(seed)
    x, w = noise(rng, 1, 2, *sizes), Const(noise(rng, 2, 3, *taps))
    totals = np.subtract(reaches(taps, attributes), attributes["strides"])
    explicit = {
        "pads": same_pads(mode, np.maximum(totals, 0).tolist()),
        "output_padding": np.maximum(-totals, 0).tolist(),
    }
    got = ours(*single("ConvTranspose", x, w, **attributes | {"pads": None}, auto_pad=mode))
    assert got[0].shape[2:] == tuple(np.multiply(sizes, attributes["strides"]))
    assert_same(got, peer(*single("ConvTranspose", x, w, **attributes | explicit)))


def pooled_by_the_standard(x, taps, attributes, ceil_mode, combine):
    """`combine` gets each window's pixels, and how many of its taps lie in image or padding."""
    axes = []
    for axis, (size, reach) in enumerate(zip(x.shape[2:], reaches(taps, attributes), strict=True)):
        stride, dilation = attributes["strides"][axis], attributes["dilations"][axis]
        before, after = attributes["pads"][axis :: len(taps)]
        count = (
            int((np.ceil if ceil_mode else np.floor)((size + before + after - reach) / stride)) + 1
        )
        count -= bool(ceil_mode and (count - 1) * stride >= size + before)
        windows = (np.arange(0, reach, dilation) + i * stride - before for i in range(count))
        axes.append([(w[(w >= 0) & (w < size)], np.sum(w < size + after)) for w in windows])
    results = [
        combine(x[0, 0][np.ix_(*(inside for inside, _ in window))], np.prod([n for _, n in window]))
        for window in itertools.product(*axes)
    ]
    return np.reshape(results, (1, 1, *map(len, axes))).astype(np.float32)


POOLS = {
    "max": ("MaxPool", {}, lambda pixels, _: pixels.max(initial=-np.inf)),
    "mean": ("AveragePool", {}, lambda pixels, _: pixels.sum() / max(pixels.size, 1)),
    "mean with pads": ("AveragePool", {"count_include_pad": 1}, lambda p, taps: p.sum() / taps),
    "lp": ("LpPool", {"p": 3}, lambda pixels, _: np.sum(abs(pixels) ** 3) ** (1 / 3)),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("pool", POOLS)
def test_pools_follow_the_standard(pool, seed):
    rng, sizes, taps, attributes = geometry(seed)
    (kind, extra, combine), x = POOLS[pool], noise(rng, 1, 1, *sizes) - 3
    for ceil_mode in (0, 1):
        model = single(kind, x, kernel_shape=taps, ceil_mode=ceil_mode, **attributes, **extra)
        assert_same(ours(*model), [pooled_by_the_standard(x, taps, attributes, ceil_mode, combine)])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("pool", POOLS)
def test_a_window_may_be_larger_than_the_image_by_less_than_a_stride(pool, seed):
    rng, (kind, extra, _) = np.random.default_rng(seed), POOLS[pool]
    sizes, strides = rng.integers(1, 4, 2), rng.integers(2, 4, 2)
    window = {"kernel_shape": (sizes + rng.integers(0, strides)).tolist()}
    window |= {"strides": strides.tolist(), "auto_pad": ("NOTSET", "VALID")[seed % 2]}
    agree(*single(kind, noise(rng, 1, 2, *sizes) - 3, symbolic=seed % 3 == 0, **window, **extra))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("size", range(5, 9))
def test_same_padding_never_crops(size, mode):
    """As in TensorFlow, where the mode comes from. ONNX Runtime crops, or refuses the node."""
    x = noise(np.random.default_rng(size), 1, 1, size)
    options = {"kernel_shape": [1], "strides": [4], "auto_pad": mode}
    for kind, *w in (["MaxPool"], ["AveragePool"], ["Conv", np.ones((1, 1, 1), "f")]):
        assert_same(ours(*single(kind, x, *w, **options)), [x[..., ::4]])


@pytest.mark.parametrize("seed", range(12))
def test_max_pool_indices_take_the_first_of_equals(seed):
    rng, sizes, taps, attributes = geometry(seed)
    x = rng.integers(-3, 1, (2, 2, *sizes)).astype(np.float32)
    order = seed // 4 % 2
    agree(*single("MaxPool", x, outputs=2, kernel_shape=taps, storage_order=order, **attributes))


def test_max_unpool_counts_indices_in_the_given_shape():
    x = noise(np.random.default_rng(0), 1, 2, 5, 5)
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    y, places = peer(*single("MaxPool", x, outputs=2, **window))
    agree(*single("MaxUnpool", y, places, ints(*x.shape), **window))
