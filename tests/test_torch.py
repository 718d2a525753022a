"""PyTorch modules and exported programs through `from_torch`, against PyTorch itself."""

import copy
import functools
import importlib.util
import subprocess
import sys

import cloudpickle
import jax
import numpy as np
import pytest
import transformers

import mpc_approx
from mpc_approx import Policy, UsageError
from mpc_approx.compiler.tracing.pytorch import without_weights

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Custom(nn.Module):
    """A module whose `forward` is `function(self, ...)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


def as_numpy(tree):
    return jax.tree.map(lambda x: x.detach().numpy(), tree)


def assert_close(results, expected, tolerance=1e-5):
    for result, right in zip(jax.tree.leaves(results), jax.tree.leaves(as_numpy(expected)), strict=True):
        assert result.shape == right.shape
        np.testing.assert_allclose(result, right, tolerance, tolerance)


def trained(module):
    """Fresh norms and biases are ones and zeros, which would hide faults."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor += torch.rand_like(tensor) / 4 if "running_var" in name else torch.randn_like(tensor) / 8
    return module.eval()


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.GroupNorm(2, 4), nn.SiLU()),
        *(nn.ConvTranspose2d(4, 2, 2, 2), nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.AdaptiveAvgPool2d(2)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(8, 3)),
    )


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Custom(lambda self, x: self.encoder(x, src_key_padding_mask=x[..., 0] > 1), encoder=layers)


MODULES = {
    "convolutional": (convnet, (1, 3, 6, 6)),
    "transformer": (encoder, (2, 4, 8)),
    "lstm": (lambda: nn.LSTM(3, 4, bidirectional=True, batch_first=True), (1, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4, 2), (2, 1, 3)),
    "rnn": (lambda: nn.RNN(3, 4), (3, 3)),
    "parametrized": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), (1, 2, 4)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_gives_what_it_gives_in_pytorch(name, spu):
    make, shape = MODULES[name]
    module, x = trained(make()), torch.randn(shape)
    function, weights = mpc_approx.from_torch(module, x)
    assert_close(jax.jit(function)(weights, x.numpy()), module(x))
    prepared = mpc_approx.prepare(function, weights, x.numpy())
    assert prepared.remaining == {}
    if name in ("convolutional", "transformer", "lstm"):
        assert_close(spu(prepared.run, prepared.weights, x.numpy()), module(x), 0.02)


TEXT = {"vocab_size": 40, "pad_token_id": 0, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
TEXT |= {"intermediate_size": 24, "initializer_range": 0.2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
VISION = {name: TEXT[name] for name in TEXT if name not in ("vocab_size", "pad_token_id")}
FAMILIES = {
    "gpt2": TEXT,
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 3},
    "bert": TEXT,
    "modernbert": TEXT | {"num_hidden_layers": 2, "local_attention": 4},
    "mpnet": TEXT,
    "deberta-v2": TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 4},
    "dinov2": VISION | {"image_size": 20, "patch_size": 4},
    "resnet": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
    "convnext": {"hidden_sizes": [8], "depths": [1], "num_stages": 1, "layer_scale_init_value": 1.0},
    "swin": {"image_size": 8, "patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2},
}
ON_SPU = ["modernbert", "dinov2", "resnet"]


def family(name):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **FAMILIES[name]))


def inputs_for(model, length=5):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(1, 3, 8, 8)}
    ids = torch.randint(2, 40, (2, length))
    ids[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_of_transformers_needs_no_mark_and_gives_pytorchs_results(name, spu):
    model = trained(family(name))
    inputs = inputs_for(model)
    function, weights = mpc_approx.from_torch(model, **inputs)
    assert weights.keys() == model.state_dict().keys()
    expected = {key: value for key, value in model(**inputs).items() if key != "past_key_values"}
    arrays = as_numpy(list(inputs.values()))
    assert_close(jax.jit(function)(weights, *arrays), expected, 1e-4)
    prepared = mpc_approx.prepare(function, weights, *arrays)
    assert prepared.remaining == {}
    if name in ON_SPU:
        assert_close(spu(prepared.run, prepared.weights, *arrays), expected, 0.03)


def test_gpt2_costs_what_its_flax_class_costs():
    config = transformers.AutoConfig.for_model("gpt2", **TEXT | {"num_hidden_layers": 2})
    ids = np.ones((2, 6), np.int32)
    flax = transformers.FlaxGPT2LMHeadModel(config, _do_init=False)
    shapes = flax.params_shape_tree
    function, weights = mpc_approx.from_torch(transformers.GPT2LMHeadModel(config).eval(), ids)
    ours = mpc_approx.profile(lambda weights, ids: function(weights, ids)["logits"][:, -1], weights, ids)
    theirs = mpc_approx.profile(lambda params, ids: flax(ids, params=params).logits[:, -1], shapes, ids)
    assert ours.patched.total.bytes == pytest.approx(theirs.patched.total.bytes, rel=0.01)
    assert ours.patched.total.messages <= theirs.patched.total.messages  # Flax also handles negative ids.


def two_blocks():
    blocks = [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()) for _ in range(2)]
    return trained(Custom(lambda self, x: self.blocks(x), blocks=nn.Sequential(*blocks)))


def test_policies_check_profile_and_calibrate_know_the_modules_by_path(spu):
    module, x = two_blocks(), torch.randn(16, 8).numpy()
    function, weights = mpc_approx.from_torch(module, x)
    policy = Policy(modules={"blocks/1": {"gelu": "exact"}})
    assert mpc_approx.prepare(function, weights, x, policy=policy).counts == {"layer_norm": 2, "gelu": 1}

    def reference(x):
        return as_numpy(module(torch.tensor(x)))

    calibrated = mpc_approx.calibrate(function, weights, x).policy
    assert {rule.path for rule in calibrated.rules} <= {"blocks/0/2", "blocks/1/2", "*"}
    assert mpc_approx.check(function, weights, x, policy=calibrated, reference=reference, logits=True).ok
    assert not mpc_approx.check(function, weights, x, reference=lambda x: reference(-x), logits=True).ok

    costs = mpc_approx.profile(function, weights, x).patched
    assert costs.by_layer.keys() == {"blocks/0", "blocks/1"}
    shared, run = mpc_approx.prepare(function, weights, x)
    spu(run, shared, x)
    assert costs.total.bytes == pytest.approx(spu.cost.bytes, rel=0.05)


def test_approximate_needs_no_prepare(spu):
    module, x = two_blocks(), torch.randn(2, 8)
    function, weights = mpc_approx.from_torch(module, x)
    assert_close(spu(mpc_approx.approximate()(function), weights, x.numpy()), module(x), 0.02)


def test_the_function_takes_other_shapes_keywords_and_trees():
    def forward(self, pair, *, extra, repeats=1):
        total = self.linear(pair[0] + pair[1]["b"]) * extra
        return {"sum": total.repeat(repeats, 1), "rest": [None, (total > 0, total.shape[0])]}

    module = Custom(forward, linear=nn.Linear(2, 2))
    example = torch.ones(1, 2)
    function, weights = mpc_approx.from_torch(module, (example, {"b": example}), repeats=2, extra=example)
    x = torch.randn(3, 2)
    expected = module((x, {"b": x}), extra=x, repeats=2)
    for result in function(weights, (x, {"b": x}), x.numpy()), function(weights, (x, {"b": x}), extra=x):
        assert_close(result["sum"], expected["sum"])
        assert (result["rest"][0], result["rest"][1][1]) == (None, 3)
    assert function(weights, (x, {"b": x}), x, repeats=3)["sum"].shape == (9, 2)


def test_a_party_with_only_the_configuration_makes_the_owners_program():
    model = family("llama").eval()
    with without_weights():
        empty = family("llama").eval()
    with torch.device("meta"):
        on_meta = family("llama").eval()
    ids = np.ones((1, 4), np.int32)
    texts = set()
    for module in model, empty, on_meta:
        function, weights = mpc_approx.from_torch(module, ids)
        assert {type(x) for x in weights.values()} == {np.ndarray if module is model else jax.ShapeDtypeStruct}
        texts.add(jax.jit(function).lower(weights, ids).as_text())
    assert len(texts) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_every_precision_runs_as_float32(dtype):
    module, x = two_blocks().to(dtype), torch.randn(3, 8).to(dtype)
    function, weights = mpc_approx.from_torch(module, x)
    assert_close(function(weights, x), copy.deepcopy(module).float()(x.float()))


def test_tied_weights_appear_once():
    module = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    module[1].weight = module[0].weight
    ids = torch.tensor([4, 1])
    for source in module, torch.export.export(module, (ids,)):
        function, weights = mpc_approx.from_torch(source, ids)
        assert len(weights) == 1
        assert_close(function(weights, ids), module(ids))


def test_every_tensor_that_a_module_holds_stays_out_of_programs_and_pickles():
    def forward(self, x):
        return self.linear(x) * self.saved * self.unsaved + self.attribute + self.nested["deep"][0].args[0] + self.open

    hidden = [torch.randn(size) for size in (8, 8, 1, 8)]
    module = Custom(forward, linear=nn.Linear(8, 8), attribute=hidden[2], open=mpc_approx.public(torch.randn(8)))
    module.register_buffer("saved", hidden[0])
    module.register_buffer("unsaved", hidden[1], persistent=False)
    module.nested = {"deep": [functools.partial(torch.add, hidden[3])]}
    module.register_forward_hook(lambda *_: None if hidden else module)
    x = torch.randn(2, 8)
    function, weights = mpc_approx.from_torch(module, x)
    assert len(weights) == 6
    shared, run = mpc_approx.prepare(function, weights, x.numpy())
    for each, arguments in (function, weights), (run, shared):
        pickled = cloudpickle.dumps(each)
        assert not any(value.tobytes() in pickled for value in weights.values())
        assert module.open.numpy().tobytes() in pickled
        assert_close(cloudpickle.loads(pickled)(arguments, x.numpy()), module(x))
    again = mpc_approx.prepare(cloudpickle.loads(cloudpickle.dumps(function)), weights, x.numpy())
    assert_close(again.run(again.weights, x.numpy()), module(x))
    constants = jax.make_jaxpr(function)(weights, x.numpy()).consts
    assert [np.ravel(each).tolist() for each in constants] == [module.open.tolist()]


def test_a_buffer_that_differs_from_what_transformers_computes_is_a_weight():
    model = family("llama").eval()
    model.rotary_emb.inv_freq *= 1.5
    model.register_buffer("centroids", torch.randn(3), persistent=False)
    _, weights = mpc_approx.from_torch(model)
    assert weights.keys() - model.state_dict().keys() == {"rotary_emb.inv_freq", "centroids"}


def test_data_from_outside_the_module_needs_a_mark():
    tensor, array, x = torch.randn(8), np.arange(8), torch.ones(8)
    for outside in lambda: tensor, lambda: torch.from_numpy(array), lambda: torch.tensor(array):
        with pytest.raises(UsageError, match=r"shape \(8,\).*mpc_approx.public"):
            mpc_approx.from_torch(Custom(lambda _, x, outside=outside: x * outside()), x)
        module = Custom(lambda _, x, outside=outside: x * mpc_approx.public(outside()))
        assert_close(mpc_approx.from_torch(module, x)[0]({}, x), module(x))
    with pytest.raises(UsageError, match="NumPy"):
        mpc_approx.from_torch(Custom(lambda _, x: x, table=array))


def test_uninitialised_memory_never_becomes_a_constant():
    def forward(_, x):
        torch.full((4096,), 7.0).sum().item()  # Leaves sevens in freed memory.
        return torch.empty(4096), torch.empty_like(x), x.new_empty(4096)

    x = torch.ones(4096)
    assert not np.any(mpc_approx.from_torch(Custom(forward), x)[0]({}, x))


def test_code_may_branch_on_public_values_and_keeps_no_traces_in_the_module():
    def forward(self, x):
        self.last, _unused = x, torch.rand([])
        positions = torch.arange(len(x))
        return x[positions[positions % 2 == 0].tolist()] if positions.max() > 2 else -x

    module = Custom(forward)
    function, _ = mpc_approx.from_torch(module, torch.ones(2))
    assert not hasattr(module, "last")
    assert not torch.compiler.is_compiling()
    for x in torch.randn(2), torch.randn(5):
        assert_close(function({}, x), module(x))


def inner(function):
    return nn.Sequential(nn.Identity(), nn.Sequential(Custom(lambda _, x: function(x))))


REFUSED = {
    "lacking": (lambda: inner(torch.lgamma), r"aten.lgamma.default in '1/0' is one of PyTorch's that we lack"),
    "bits": (lambda: inner(lambda x: x.view(torch.int32)), r"aten.view.dtype in '1/0'"),
    "branch": (lambda: inner(lambda x: x if x.sum() > 0 else -x), r"in '1/0' makes a branch or a shape depend"),
    "shape": (lambda: inner(lambda x: x[x > 0]), r"in '1/0' makes a branch or a shape depend"),
    "list": (lambda: inner(lambda x: x.tolist()), r"in '1/0' makes a branch or a shape depend"),
    "dropout": (lambda: nn.Sequential(nn.Dropout()), r"in '0' draws random numbers.*eval\(\)"),
    "attention": (lambda: inner(lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.1)), r"random.*eval\(\)"),
    "noise": (lambda: inner(lambda x: x + torch.rand(3)), r"aten.rand.default in '1/0' draws random numbers"),
    "write": (lambda: inner(lambda x: (x.T + 1).view(-1).zero_()), "Use reshape"),
    "statistics": (lambda: nn.Sequential(nn.BatchNorm1d(3)), r"changes '0.num_batches_tracked'.*eval\(\)"),
    "mismatch": (lambda: nn.Sequential(nn.Linear(4, 2)), r"fails in module '0' on inputs of shapes \(2, 3\)"),
    "lazy": (lambda: nn.LazyLinear(2), "Run it once"),
    "result": (lambda: inner(lambda x: object()), "returns a object"),
    "complex": (lambda: inner(lambda x: x * 1j), "complex64"),
    "function": (lambda: torch.relu, "takes an nn.Module"),
    "file": (lambda: "missing.pt2", "no file"),
    "other file": (lambda: __file__, "not a program from torch.export.save"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_converted_is_refused_with_its_place(name):
    make, message = REFUSED[name]
    with pytest.raises(UsageError, match=message):
        mpc_approx.from_torch(make(), torch.ones(2, 3))


def test_bad_calls_are_refused():
    module = Custom(lambda self, x: x + self.places(torch.arange(len(x))), places=nn.Embedding(4, 2))
    function, weights = mpc_approx.from_torch(module, x=torch.ones(3, 2))
    x = np.ones((3, 2), np.float32)
    for arguments, message in [
        ((weights, np.ones((5, 2))), "module 'places': Index 4 is out of range.*shorten the input"),
        ((x, x), "must be the weights"),
        (({}, x), "lack 'places.weight'"),
        (({"places.weight": x}, x), r"shape \(3, 2\), not \(4, 2\)"),
        ((weights, transformers.DynamicCache()), "An input is a DynamicCache"),
        ((weights, x, x), "Too many inputs"),
        ((weights, np.full((3, 2), 2**40)), "does not fit in 32 bits"),
    ]:
        with pytest.raises(UsageError, match=message):
            function(*arguments)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("name", ["convolutional", "transformer"])
def test_a_saved_program_gives_what_its_module_gives(name, decomposed, tmp_path):
    make, shape = MODULES[name]
    module, x = trained(make()), torch.randn(shape)
    program = torch.export.export(module, (x,))
    torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / "program.pt2")
    function, weights = mpc_approx.from_torch(tmp_path / "program.pt2")
    assert weights.keys() == module.state_dict().keys()
    pickled = cloudpickle.dumps(function)
    assert x.numpy().tobytes() not in pickled
    assert_close(jax.jit(cloudpickle.loads(pickled))(weights, x.numpy()), module(x))
    ours, direct = (
        mpc_approx.prepare(*each, x.numpy()) for each in ((function, weights), mpc_approx.from_torch(module))
    )
    assert (ours.counts, ours.remaining) == (direct.counts, {})


def test_an_exported_language_model_keeps_its_keywords_paths_and_range_of_lengths():
    model = family("llama").eval()
    length = {1: torch.export.Dim("length", max=8)}
    shapes = {"input_ids": length, "attention_mask": length, "use_cache": None}
    program = torch.export.export(model, (), inputs_for(model) | {"use_cache": False}, dynamic_shapes=shapes)
    function, weights = mpc_approx.from_torch(program)
    inputs = inputs_for(model, 7)
    ids, mask = as_numpy(list(inputs.values()))
    assert_close(jax.jit(function)(weights, ids, mask), model(**inputs).last_hidden_state, 1e-4)
    assert "layers/0/mlp/up_proj" in {step.path for step in function.recording(ids, mask).steps}
    for arguments in (ids, mask[:, :6]), as_numpy(list(inputs_for(model, 9).values())), (ids[:1], mask[:1]), (ids,):
        with pytest.raises(UsageError, match="was exported for"):
            function(weights, *arguments)


def test_a_saved_program_may_branch_but_not_keep_state():
    module = Custom(lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * torch.tensor([1.0, 2.0]),)))
    function, weights = mpc_approx.from_torch(torch.export.export(module, (torch.ones(2),)))
    assert weights == {}
    assert_close(function({}, -torch.ones(2)), torch.tensor([-1.0, -2.0]).cos())
    training = torch.export.export(nn.BatchNorm1d(3), (torch.ones(2, 3),))
    for program in training, training.run_decompositions():
        with pytest.raises(UsageError, match=r"eval\(\)"):
            mpc_approx.from_torch(program, torch.ones(2, 3))


def test_pytorch_is_an_extra(monkeypatch):
    code = "import sys, mpc_approx; mpc_approx.from_torch, mpc_approx.prepare; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UsageError, match=r"mpc-approx\[torch\]"):
        mpc_approx.from_torch(nn.ReLU())
