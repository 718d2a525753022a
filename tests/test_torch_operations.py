"""Each entry of the PyTorch front end's table, against PyTorch."""

import inspect
import math

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import mpc_approx

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

from mpc_approx.compiler.tracing.pytorch.operations import OPERATIONS  # noqa: E402

F, aten = torch.nn.functional, torch.ops.aten


def spread(*shape, seed=0):
    """Values from −2 to 2, in no order. No two are close, so that rankings do not depend on rounding."""
    steps = np.random.default_rng([seed, *shape]).permutation(math.prod(shape))
    return torch.tensor((steps + 0.3 + 0.1 * seed) / len(steps) * 4 - 2, dtype=torch.float32).reshape(shape)


# A case names the inputs that it takes.
INPUTS = {
    "x": spread(3, 4),
    "y": spread(3, 4, seed=1),
    "row": spread(4, seed=2),
    "one": torch.tensor(0.7),
    "positive": spread(3, 4, seed=3).abs() + 0.25,
    "cube": spread(2, 3, 4),
    "line": spread(2, 4, 7),
    "image": spread(1, 4, 5, 6),
    "volume": spread(1, 2, 3, 4, 4),
    "kernel": spread(4, 2, 3, 2) / 4,
    "heads": spread(1, 4, 3, 2),
    "keys": spread(1, 4, 4, 2, seed=1),
    "n": torch.tensor([[7, -7, 0, 12], [-3, 5, 100, -40], [1, 2, 2, -1]]),
    "m": torch.tensor([2, -2, 5, 3]),
    "byte": torch.tensor([0, 3, 200, 255], dtype=torch.uint8),
    "ids": torch.tensor([2, 0, 2]),
    "picks": torch.tensor([[3, 0], [1, 2]]),
    "flag": torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], dtype=torch.bool),
}


def written(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def write_through_views(cube, row):
    whole = cube * 1
    first, turned, before = whole[0], whole.transpose(0, 2), whole.clone()
    turned[1:3] += 1
    first[:, ::2].mul_(row[:2])
    whole.view(6, 4)[4] = row
    whole.diagonal(0, 1, 2).zero_()
    return whole, first, turned, before


def write_into_a_constant(x):
    table = torch.zeros(3, 8)
    right, early = table[:, 4:], x + table[:, :4]
    table[1] = 5
    table[:, 1::2] = x
    table[0, 0] = 2
    return table, right, early


def reshape_in_place(x):
    y = (x + 1).unsqueeze_(0).transpose_(1, 2).squeeze_(0)
    z = x.clone()
    z.data = y * 2
    return y, z, torch.add(x, 1, out=torch.empty(3, 4)), torch.zeros(2, 1).squeeze_(1) + x[0, :2]


def attention(heads, keys, *args, **options):
    return F.scaled_dot_product_attention(heads, keys, keys.flip(-1), *args, **options)


def bags(x, ids, **options):
    return F.embedding_bag(torch.cat([ids, ids // 2]), x, torch.tensor([0, 2, 2]), **options)


# fmt: off
CASES = {
    "signs": lambda x, n: (x.abs(), -x, x.sign(), n.abs(), -n, n.sign()),
    "rounding": lambda x, n: (x.floor(), x.ceil(), x.trunc(), x.round(), n.floor(), n.round(), x.long(), x.frac()),
    "roots": lambda positive: (positive.sqrt(), positive.rsqrt(), positive.reciprocal(), 2 / positive),
    "exponentials": lambda x: (x.exp(), x.exp2(), x.expm1(), 2**x, x.sinh(), x.cosh()),
    "logarithms": lambda positive: (positive.log(), positive.log2(), positive.log10(), positive.log1p()),
    "angles": lambda x, y: (x.sin(), x.cos(), x.atan(), x.atan2(y), (x / 3).asin(), (x / 3).acos()),
    "tangent": lambda x: (x / 2).tan(),
    "areas": lambda x, positive: (x.asinh(), (positive + 1).acosh(), (x / 3).atanh()),
    "curves": lambda x: (x.erf(), x.erfc(), x.tanh(), x.sigmoid(), F.logsigmoid(x), F.silu(x), F.mish(x)),
    "gelu": lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.glu(x)),
    "softplus": lambda x: (F.softplus(x), F.softplus(x, 2), F.softplus(x, 2, 1)),
    "elu": lambda x: (F.elu(x), F.elu(x, 0.5), F.selu(x), F.celu(x, 2)),
    "hinges": lambda x, row: (x.relu(), F.relu6(x * 4), F.hardtanh(x), F.leaky_relu(x), F.leaky_relu(x, 0.3),
                              F.prelu(x, row), F.hardswish(x), F.hardsigmoid(x), F.softshrink(x), F.threshold(x, 1, 5)),
    "clamp": lambda x, row, n: (x.clamp(-1, 1), x.clamp(min=0), x.clamp_max(0.5), x.clamp(row, row + 1), n.clamp(0.5),
                                x.maximum(row), x.minimum(row), n.clamp(max=torch.iinfo(torch.int64).max)),
    "sums": lambda x, row, n: (x + row, x + 1, x.add(row, alpha=2), x - n, n - 0.5, 1 - x, torch.rsub(x, row, alpha=3),
                               aten.add.Scalar(n, 2, 3), aten.sub.Scalar(x, 2), x.lerp(row, 0.25), x.addcmul(x, row)),
    "products": lambda x, n, m, flag: (x * n, n * 0.5, x * flag, flag * flag[0], flag + flag[2], x / m, n / m, x / 3,
                                       aten.mul.Scalar(x, 2), aten.div.Scalar(n, 4)),
    "integer division": lambda n, m: (n // m, n // 3, n % m, n % 3, n.fmod(m), n.fmod(3),
                                      n.div(m, rounding_mode="trunc"), n.div(m, rounding_mode="floor"),
                                      aten.div.Scalar_mode(n, 2, rounding_mode=None)),
    "float division": lambda x: (x // 0.7, x % 0.7, x.fmod(0.7), x.div(0.7, rounding_mode="trunc")),
    "powers": lambda x, positive, n: (x**2, x**3.0, positive**-1, positive**0.5, positive**1.5, positive**x, n**2),
    "comparisons": lambda x, y: (x == x.flip(0), x != y, x < y, x <= y, x > y, x >= y),
    "comparisons with numbers": lambda n, byte: (n == 2, n != 2, n < 1.5, n <= 2, n > 0, n >= 2, byte > 100),
    "logic": lambda flag, n: (~flag, flag & flag[2], flag | flag[2], flag ^ flag[2], n.logical_not(), n.bool(),
                              n.logical_and(flag), n.logical_or(flag), n.logical_xor(flag)),
    "bits": lambda n, m: (n & m, n | m, n ^ m, ~n, n & 6, n | 6, n ^ 6),
    "infinities": lambda x, flag: [test(x.masked_fill(flag, -math.inf)) for test in (torch.isinf, torch.isfinite)],
    "not a number": lambda x: (x.log().isnan(), x.log().nan_to_num(3.0)),
    "choices": lambda x, n, flag, one: (x.where(flag, n), torch.where(flag, 1, 0.5), x.masked_fill(flag, 9),
                                        x.masked_fill(flag[0], one), torch.isin(n, torch.tensor([2, 7]))),
    "branches": lambda x, one: torch.cond(one > 0, lambda x: x + 1, lambda x: x * 2, (x,)),
    "conversions": lambda x, n, byte: (n.float(), n.int(), x.double(), byte / 255, x.to("cpu"), x.detach(), x[...]),
    "fills": lambda x, row, one: (x.clone().fill_(2), x.clone().fill_(one), x.clone().copy_(row), x.new_ones(2),
                                  torch.zeros_like(x), torch.full_like(x, 3), torch.native_dropout(x, 0.5, False)[0]),
    "reshapes": lambda cube: (
        cube.view(6, 4), cube.mT.reshape(-1), cube.flatten(1), cube[None].squeeze(), cube[:1].squeeze(0),
        cube[:1, :1].squeeze((0, 1)), aten._reshape_alias(cube, [24], [1]), aten.alias(cube)),
    "axes": lambda cube, x, row, one: (cube.permute(2, 0, -2), cube.mT, x.t(), row.t(), one.t(), row.expand(2, -1)),
    "slices": lambda cube: (cube[1], cube[:, -1], cube[..., 1::2], cube[:, -2:9], cube[:, 2:1], cube.narrow(2, 1, 2)),
    "pieces": lambda cube: (
        cube.split(3, -1), cube.split([1, 2], 1), cube.chunk(2), cube.unbind(1), cube.unsafe_split(1)),
    "joins": lambda x, n: (torch.cat([x, n], -1), torch.cat([torch.tensor([]), x]), torch.stack([x, n], -1)),
    "copies": lambda x: (x.repeat(2, 1, 2), x.repeat_interleave(2, 1), x.repeat_interleave(torch.tensor([1, 0, 2]), 0)),
    "orders": lambda x: (x.flip(0, -1), x.roll(1), x.roll((1, -1), (0, 1)), x.tril(), x.triu(1), x.rot90()),
    "strides": lambda x: (x.diagonal(1), x.unfold(1, 2, 1), x.as_strided((2, 2), (1, 5), 1), x[0].diag()),
    "padding": lambda x: (F.pad(x, (1, 2)), F.pad(x, (-1, 1, 2, -1), value=3), F.pad(x, (1, 1), "circular")),
    "padding with own entries": lambda line, image, volume: [
        F.pad(each, (2, 1, 0, 1, 1, -1)[: 2 * each.ndim - 4], mode)
        for each in (line, image, volume) for mode in ("reflect", "replicate")],
    "pixels": lambda image: (F.pixel_shuffle(image, 2), F.unfold(image, 2), F.fold(image.view(1, 4, 30), (6, 7), 2)),
    "scatters of slices": lambda x, y, row: (x.slice_scatter(y[:, :2], 1, 1, None, 2), x.select_scatter(row, 0, -1)),
    "writes through views": write_through_views,
    "writes into a constant": write_into_a_constant,
    "reshapes in place": reshape_in_place,
    "arithmetic in place": lambda x, n, flag: (
        x.clone().add_(n).relu_().clamp_(max=3), flag.clone().__ior__(x > 0), F.silu(x * 1, inplace=True),
        n.int().mul_(n), x.clone().masked_fill_(flag, 0)),
    "embedding": lambda x, ids: (F.embedding(ids[None], x), F.embedding(torch.tensor([[1, 2], [0, 0]]), x),
                                 F.embedding(ids, torch.eye(3)), F.one_hot(ids, 4)),
    "bags": lambda x, ids: (bags(x, ids, mode="sum", per_sample_weights=x.view(-1)[:6]), bags(x, ids, padding_idx=1),
                            bags(x, ids, mode="max"), bags(x, ids, mode="sum", include_last_offset=False)),
    "secret indices": lambda cube, ids, picks: (
        cube[:, ids], cube[:, ids - 3], cube[:, ids[:2], picks], cube[1, ids[0]], cube[torch.arange(2), :, picks],
        cube.index_select(1, ids), aten._unsafe_index(cube, [None, ids])),
    "secret scalar indices": lambda cube, picks, one: (
        cube[None, ..., picks[0, 0]], cube[picks[1, 0], :, picks[1, 1]], written(cube, (0, picks[1, 1]), one),
        written(cube, (picks[1, 0], slice(1, None), picks[0, 0]), cube[0, :2, 0])),
    "public indices": lambda cube: (cube[:, [2, -3]], cube[[0, 1], :, [3, 0]], cube[torch.eye(2, 3).bool()],
                                    cube.view(-1)[torch.arange(70) * 7 % 24], cube[:, torch.arange(0)]),
    "gather": lambda x, picks: (x.gather(1, picks), x.gather(0, torch.tensor([[2, 0]])), x.take(picks)),
    "index_put": lambda x, y, ids, picks: (written(x, ids[:2], y[:2]), written(x, (slice(None), picks[0]), 1.0),
                                           written(x, ([0, 2], [1, 1]), y[0, :2]), x.index_put((ids,), y, True),
                                           x.index_add(0, torch.tensor([1, 1, 0]), y), x.index_fill(1, picks[1], 4),
                                           x.index_copy(1, picks[0], y[:, :2])),
    "writes under masks": lambda x, y, row, flag: (
        written(x, flag, 5.0), written(x, flag[:, 0], row), x.masked_scatter(flag, y),
        written(x, torch.eye(3, 4).bool(), y[:, 0])),
    "scatter": lambda x, y, picks: (x.scatter(1, picks, y), x.scatter(1, picks, 7), x.scatter_add(1, picks // 2, y),
                                    x.scatter(0, torch.tensor([[2, 0]]), y)),
    "scatter_reduce": lambda x, y, picks: [
        x.scatter_reduce(1, picks // 2, y, how, include_self=own)
        for how in ("sum", "prod", "mean", "amax", "amin") for own in (True, False)],
    "buckets": lambda n, m: [torch.bucketize(n, torch.tensor([-3, 2, 7]), right=right) for right in (True, False)],
    "totals": lambda cube, flag, one: (
        cube.sum(), cube.sum((0, -1), True), flag.sum(1), cube.mean(), cube.mean(-1), one.sum(0), cube[0, 0].prod(),
        cube.prod(0), cube.logsumexp(1), flag.sum(dtype=torch.float32)),
    "truths": lambda flag, n: (flag.any(), flag.any(1), n.any((0, 1)), flag.all(), n.all(0, True), n.all(())),
    "extremes": lambda cube: (cube.max(), cube.min(), cube.amax((0, 2)), cube.amin(1, True), tuple(cube.max(1)),
                              tuple(cube.min(-1, True)), cube.argmax(), cube.argmax(1, True), cube.argmin(-1)),
    "statistics": lambda cube: (
        cube.var(), cube.var(1, False), cube.std((0, 2), keepdim=True), torch.var_mean(cube, -1)),
    "norms": lambda x, y: (x.norm(), [x.norm(p, 1) for p in (0, 1, 3, math.inf, -math.inf)], F.normalize(x),
                           F.cosine_similarity(x, y), torch.cdist(x, y), torch.cdist(x, y, 1)),
    "running totals": lambda x, flag, n: (x.cumsum(0), flag.cumsum(-1), x.cumprod(1), n.diff()),
    "softmax": lambda cube: (cube.softmax(-1), cube.softmax(0), cube.log_softmax(1), F.softmin(cube, 2)),
    "rankings": lambda x, n: [tuple(each) for each in (x.topk(2), x.topk(2, 0, False), x.sort(), x.sort(0, True),
                                                       n.sort(stable=True), n.sort(descending=True, stable=True))],
    "losses": lambda x, y, ids: (F.cross_entropy(x, ids), F.mse_loss(x, y), F.smooth_l1_loss(x, y)),
    "matrix products": lambda x, y, row, cube: (
        cube @ x.T, row @ row, x.mm(y.T), cube.bmm(cube.mT), x.mv(row), row.dot(row),
        torch.einsum("abc,bc->ab", cube, x), cube.view(6, 4).mm(x.T)),
    "dense layers": lambda x, row, cube: (
        F.linear(cube, x), F.linear(cube, x, row[:3]), F.linear(x, row),
        row[:3].addmm(cube.view(6, 4), x.T, beta=2, alpha=0.5), cube.view(6, 4)[:, :3].addmm(cube.view(6, 4), x.T),
        row[:3].baddbmm(cube, cube.mT)),
    "layer norms": lambda cube, row: (
        F.layer_norm(cube, [4], row, row), F.layer_norm(cube, [3, 4]), F.rms_norm(cube, [4]),
        F.rms_norm(cube, [4], row, 0.1), torch.native_layer_norm(cube, [4], None, row, 0.1)),
    "channel norms": lambda image, row, positive: (
        F.group_norm(image, 2, row, row), F.instance_norm(image, weight=row), F.local_response_norm(image, 2),
        F.batch_norm(image, row, positive[0], row, row), F.batch_norm(image, None, None, training=True),
        aten._native_batch_norm_legit_no_training(image, None, row, row, positive[0], 0.1, 0.1)[0],
        aten._native_batch_norm_legit.no_stats(image, row, None, True, 0.1, 0.1)),
    "attention": lambda heads, keys: (attention(heads, keys), attention(heads, keys, is_causal=True, scale=0.3),
                                      attention(heads, keys[:, :2], enable_gqa=True)),
    "masked attention": lambda heads, keys, flag, x: (
        attention(heads, keys, flag), attention(heads, keys, x),
        attention(heads, keys, x.masked_fill(~flag, -math.inf)),
        attention(heads, keys, torch.ones(3, 4).bool().tril(-1))),
    "convolutions": lambda line, image, volume, kernel, row: (
        F.conv1d(line, kernel.view(4, 4, 3), row, 2, 1), F.conv2d(image, kernel, row, (1, 2), (2, 0), (2, 1), 2),
        F.conv2d(image, kernel[:, :1, :, :1], None, 1, "same", 1, 4), F.conv3d(volume, kernel[..., None], None, 2),
        F.conv2d(image[0, :2], kernel, stride=(3, 2))),
    "transposed convolutions": lambda line, image, volume, kernel, row: (
        F.conv_transpose1d(line, kernel[..., 0], row[:2], 2, 3), F.conv_transpose3d(volume, kernel.view(2, 2, 2, 3, 2)),
        F.conv_transpose2d(image, kernel, row, (2, 3), (1, 0), (1, 2), 2, (1, 2))),
    "max pooling": lambda line, image, volume: (
        F.max_pool1d(line, 2), F.max_pool2d(image, 3, 2, 1, return_indices=True), F.max_pool3d(volume, 2),
        F.max_pool2d(image, 2, 2, 1, 2, True), F.adaptive_max_pool2d(image, (2, 4), True),
        F.adaptive_max_pool3d(volume, 2), F.max_pool2d(image.round(), 2, return_indices=True)),
    "mean pooling": lambda line, image, volume: (
        F.avg_pool1d(line, 2), F.avg_pool2d(image, 3, 2, 1, True), F.avg_pool2d(image, 3, 2, 1, True, False),
        F.avg_pool2d(image, 2, divisor_override=3), F.avg_pool3d(volume, 2), F.adaptive_avg_pool2d(image, (2, 4)),
        F.adaptive_avg_pool2d(image, 1), F.adaptive_avg_pool3d(volume, 2)),
    "nearest neighbours": lambda line, image, volume: [
        F.interpolate(each, scale_factor=scale, mode=mode)
        for each in (line, image, volume)
        for mode, scale in (("nearest", 2), ("nearest", 0.7), ("nearest-exact", 1.6))],
    "interpolation": lambda line, image, volume: (
        F.interpolate(line, 10, mode="linear", align_corners=True), F.interpolate(volume, (2, 5, 4), mode="trilinear"),
        [F.interpolate(image, scale_factor=(1.7, 0.6), mode=mode, antialias=smooth)
         for mode in ("bilinear", "bicubic") for smooth in (False, True)],
        F.interpolate(image, (3, 9), mode="bicubic", align_corners=True)),
}
# fmt: on


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def converted(case):
    inputs = [INPUTS[name] for name in inspect.signature(case).parameters]
    return mpc_approx.from_torch(Calls(case))[0], [x.numpy() for x in inputs], case(*inputs)


def assert_close(results, expected, tolerance):
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    for i, (result, tensor) in enumerate(pairs):
        right = tensor.numpy()
        assert (result.shape, result.dtype) == (right.shape, jax.dtypes.canonicalize_dtype(right.dtype)), f"result {i}"
        np.testing.assert_allclose(np.float64(result), np.float64(right), tolerance, tolerance, err_msg=f"result {i}")


@pytest.mark.parametrize("name", CASES)
def test_an_operation_gives_what_pytorch_gives(name):
    function, inputs, expected = converted(CASES[name])
    assert_close(jax.jit(function)({}, *inputs), expected, 1e-5)


def test_every_entry_of_the_table_has_a_case():
    recordings = [function.recording(*inputs) for function, inputs, _ in map(converted, CASES.values())]
    assert set(OPERATIONS) - {step.operation for recording in recordings for step in recording.steps} == set()


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[None],
    lambda x: x.flatten(),  # A view of some layouts, and a copy of others.
    lambda x: x.contiguous(),
    lambda x: x.movedim(0, -1) * 1,
    lambda x: x.chunk(2, -1)[-1],
]


@hypothesis.given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(VIEWS), st.booleans()), min_size=4, max_size=8))
def test_a_write_reaches_exactly_the_tensors_that_share_its_memory(moves):
    def case(cube, one):
        tensors = [cube * 1, torch.ones(3, 4, 2)]
        for i, (source, view, is_secret) in enumerate(moves):
            tensors.append(view(tensors[source % len(tensors)]))
            tensors[-1].add_(one * i if is_secret else i)
        return tensors

    function, inputs, expected = converted(case)
    assert_close(jax.jit(function)({}, *inputs), expected, 1e-5)


# The forms that are the front end's own. The others come down to kernels, which have their own tests on SPU.
ON_SPU = [
    "choices", "branches", "strides", "padding with own entries", "writes through views", "writes into a constant",
    "secret indices", "secret scalar indices", "public indices", "gather", "writes under masks", "running totals",
    "rankings", "masked attention", "convolutions", "transposed convolutions", "max pooling", "mean pooling",
    "nearest neighbours", "interpolation", "index_put",
]  # fmt: skip


@pytest.mark.parametrize("name", ON_SPU)
def test_an_operation_is_right_on_spu(name, spu):
    function, inputs, expected = converted(CASES[name])
    shared, run = mpc_approx.prepare(function, {}, *inputs)
    assert_close(spu(run, shared, *inputs), expected, 0.01)
