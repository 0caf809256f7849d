"""Warm starts, frozen weights and LoRA."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import special

import fedjax_sim as fs
from fedjax_sim.core import trees

pytestmark = pytest.mark.unoptimised

RNG = np.random.default_rng(0)
X, Y, OWNERS = RNG.normal(size=(30, 4)), RNG.integers(3, size=30), np.arange(30) % 3
DATA = fs.data.Arrays(x=X, y=Y, clients=OWNERS, x_test=X, y_test=Y, clients_test=OWNERS)
SHAPES = {"hidden_0": (4, 5), "output": (5, 3)}
FIRST = {
    name: {
        "kernel": RNG.normal(size=shape).astype(np.float32),
        "bias": RNG.normal(size=shape[1]).astype(np.float32),
    }
    for name, shape in SHAPES.items()
}
MLP, STEPS = fs.models.MLP(hidden=(5,)), fs.algorithms.FedAvg(lr=0.3, local_steps=2)


def experiment(algorithm=STEPS, rounds=3, **arguments):
    task = fs.tasks.Classification(**{"data": DATA, "model": MLP, "init": FIRST} | arguments)
    return fs.Experiment(task=task, algorithm=algorithm, rounds=rounds)


def flat(tree):
    return dict(zip(trees.names(tree), jax.tree.leaves(tree), strict=True))


def same_bits(first, second):
    assert jax.tree.all(
        jax.tree.map(lambda a, b: a.dtype == b.dtype and a.tobytes() == b.tobytes(), first, second)
    )


def features(x, kernel=FIRST["hidden_0"]["kernel"]):
    return np.maximum(x @ kernel + FIRST["hidden_0"]["bias"], 0)


def slope(scores, y):
    return (special.softmax(scores, 1) - np.eye(3)[y]) / len(y)


def test_a_head_trains_as_a_numpy_loop_on_frozen_features_and_alone_is_sent_and_saved(tmp_path):
    tuned = experiment(trainable="output")
    fs.run(tuned.replace(rounds=2), out=tmp_path)
    result = fs.run(tuned, out=tmp_path)
    w, ones = np.vstack([FIRST["output"]["kernel"], FIRST["output"]["bias"]]), np.c_[features(X), np.ones(30)]
    for _ in range(3):
        each = [w.astype(float) for _ in range(3)]
        for k, own in [*enumerate(each)] * 2:
            own -= 0.3 * ones[k == OWNERS].T @ slope(ones[k == OWNERS] @ own, Y[k == OWNERS])
        w = np.mean(each, 0)
    assert list(flat(result.params)) == ["output/bias", "output/kernel"]
    np.testing.assert_allclose(result.params["output"]["kernel"], w[:-1], atol=1e-5)
    assert result.metrics["bytes_up"][-1] == result.metrics["bytes_down"][-1] == 3 * 3 * 18 * 4
    assert not [name for file in tmp_path.rglob("*.npz") for name in np.load(file) if "hidden" in name]
    model = fs.load(tmp_path).model()
    same_bits(model.params["hidden_0"], FIRST["hidden_0"])
    np.testing.assert_allclose(model.predict(X, probabilities=True), special.softmax(ones @ w, 1), atol=1e-5)


DECAYING = fs.optimizers.Optax(name="adamw", options={"weight_decay": 0.5})


@pytest.mark.parametrize(
    ("algorithm", "dtype", "parts"),
    [
        (fs.algorithms.FedAdam(), np.float16, {"privacy": fs.privacy.LocalDP(noise_multiplier=1)}),
        (fs.algorithms.FedYogi(), jnp.bfloat16, {"compression": fs.compression.TopK()}),
        (fs.algorithms.FedAdagrad(), np.float16, {"privacy": fs.privacy.CentralDP(noise_multiplier=1)}),
        (fs.algorithms.FedAvgM(), jnp.bfloat16, {"compression": fs.compression.Sign()}),
        (fs.algorithms.FedAvg(server_optimizer=DECAYING, server_lr=0.1), np.float16, {}),
    ],
)
def test_a_trunk_keeps_its_type_and_bits_under_noise_compression_decay_and_server_optimisers(
    algorithm, dtype, parts
):
    trunk = jax.tree.map(lambda leaf: leaf.astype(dtype), FIRST["hidden_0"])
    tuned = experiment(
        algorithm.replace(weight_decay=0.1), init=FIRST | {"hidden_0": trunk}, trainable="output", l2=0.1
    )
    result = fs.run(tuned.replace(**parts))
    same_bits(result.model().params["hidden_0"], trunk)
    assert trees.nbytes(tuned.task.problem().networks[0].frozen) == 25 * 2
    # The run's own loss shows that it trained over that trunk.
    hidden = np.maximum(X @ trunk["kernel"].astype(float) + trunk["bias"].astype(float), 0)
    scores = hidden @ result.params["output"]["kernel"] + result.params["output"]["bias"]
    assert result.metrics["test_loss"][-1] == pytest.approx(
        -special.log_softmax(scores, 1)[np.arange(30), Y].mean(), rel=1e-5
    )


def test_a_frozen_run_that_scores_a_sample_scores_its_clients_only_when_asked(tmp_path):
    result = fs.run(experiment(trainable="output", eval_examples=5), out=tmp_path)
    assert not (tmp_path / "clients.csv").exists()
    assert result.per_client().test_accuracy.mean() == pytest.approx(result.metrics["test_accuracy"][-1])


def test_a_result_a_folder_and_a_file_start_where_a_run_ended(tmp_path):
    whole, file = fs.run(experiment(rounds=4)), tmp_path / "weights.safetensors"
    half = fs.run(experiment(rounds=2), out=tmp_path / "half")
    save_file({name.replace("/", "."): leaf for name, leaf in flat(half.params).items()}, file)
    for init in half, half.model(), {"params": half.params}, tmp_path / "half", file:
        same_bits(fs.run(experiment(rounds=2, init=init)).params, whole.params)


def test_a_changed_file_is_read_again_and_refused_by_the_folder(tmp_path):
    file, out = tmp_path / "weights.safetensors", tmp_path / "run"
    save_file(flat(FIRST), file)
    tuned = experiment(init=file, trainable="output")
    before = fs.run(tuned, out=out)
    save_file({name: 2 * leaf for name, leaf in flat(FIRST).items()}, file)
    assert fs.run(tuned).metrics["train_loss"][0] != before.metrics["train_loss"][0]
    with pytest.raises(fs.InputError, match="first weights"):
        fs.run(tuned.replace(rounds=5), out=out)
    for result in before, fs.load(out):
        with pytest.raises(fs.InputError, match="no longer those that the run froze"):
            result.predict(X)


def test_reinit_gives_a_new_head_and_frozen_layers_with_no_init_are_those_of_seed_0():
    other = FIRST | {"output": {"kernel": np.zeros((5, 10))}}
    fresh = fs.run(experiment(rounds=0, init=None)).params
    same_bits(
        fs.run(experiment(rounds=0, init=other, reinit="output")).params,
        fresh | {"hidden_0": FIRST["hidden_0"]},
    )
    random = fs.run(experiment(rounds=0, init=None, trainable="output").replace(seed=5)).model().params
    same_bits(random["hidden_0"], fresh["hidden_0"])
    assert (random["output"]["kernel"] != fresh["output"]["kernel"]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"init": {"output": FIRST["output"]}}, r"lacks \['hidden_0/bias', 'hidden_0/kernel'\].*reinit"),
        ({"init": FIRST | {"other": FIRST["output"]}}, r"has \['other/bias'"),
        ({"init": FIRST | {"output": FIRST["hidden_0"]}}, r"output/bias has the shape \(5,\).*\(3,\)"),
        ({"init": {"output": np.array([np.nan])}}, "finite numbers"),
        ({"init": 3}, "give it a dict of parameters"),
        ({"init": __file__}, "not a safetensors file"),
        ({"trainable": "head"}, "names 'head'.*choose from hidden_0, output"),
        ({"trainable": nn.Conv}, "one of flax.linen.linear.Dense"),
        ({"trainable": []}, "no parameter to train"),
        ({"model": fs.models.LoRA(MLP, 2, "query")}, "'query'.*choose from hidden_0, output"),
    ],
)
def test_bad_weights_and_names_are_refused(arguments, message):
    with pytest.raises(fs.InputError, match=message):
        fs.run(experiment(**arguments))


class Attending(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, name="norm")(nn.Dense(6)(x)).reshape(-1, 2, 3)
        return nn.Dense(3, name="output")(nn.MultiHeadDotProductAttention(2, qkv_features=4)(x).mean(1))


def attending_nnx():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first, self.norm = nnx.Linear(4, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs)
            self.attend = nnx.MultiHeadAttention(2, 3, 4, decode=False, rngs=rngs)
            self.output = nnx.Linear(3, 3, rngs=rngs)

        def __call__(self, x):
            return self.output(self.attend(self.norm(self.first(x)).reshape(-1, 2, 3)).mean(1))

    return Net(nnx.Rngs(0))


@pytest.mark.parametrize("make", [Attending, attending_nnx])
def test_lora_starts_as_the_base_model_and_merges_into_it(make):
    model = make()
    base = fs.run(experiment(rounds=0, model=model, init=None))
    result = fs.run(experiment(model=fs.models.LoRA(model, 2, alpha=3), init=base))
    assert result.metrics["test_loss"][0] == base.metrics["test_loss"][0] > result.metrics["test_loss"][-1]
    assert len(flat(result.params)) == 2 * 6 and result.statistics is None
    same_bits(result.model().statistics, base.statistics)
    merged = fs.run(experiment(rounds=0, model=model, init=result))
    np.testing.assert_allclose(
        merged.predict(X, probabilities=True), result.predict(X, probabilities=True), atol=1e-6
    )

    # A frozen BatchNorm trains in evaluation mode, so a step follows the gradient of the reported loss.
    problem = result.experiment.task.problem()
    batch, weights = (jnp.asarray(X), jnp.asarray(Y)), jnp.ones(30)
    both = jax.jit(
        lambda p, w: (
            p.training_gradient(w, batch, weights, fs.core.streams.Stream.of(0))[0],
            p.batch_gradient(w, batch, weights),
        )
    )
    np.testing.assert_allclose(*map(trees.flat, both(problem, result.params)), atol=1e-5)


class Mirrored(nn.Module):
    @nn.compact
    def __call__(self, x):
        layer = nn.Dense(5, name="tied")
        return nn.Dense(3, name="output")(layer(x) @ layer.variables["params"]["kernel"].T)


def test_lora_is_not_merged_into_a_kernel_that_is_also_used_outside_its_layer():
    result = fs.run(experiment(model=fs.models.LoRA(Mirrored(), 2), init=None))
    assert result.predict(X).shape == (30,)
    with pytest.raises(fs.InputError, match="Merging LoRA would change the outputs of Mirrored"):
        _ = result.model().params


@pytest.mark.parametrize("freeze_first", [False, True])
def test_lora_and_its_error_equal_a_numpy_loop(freeze_first):
    model = fs.models.LoRA(MLP, 2, "output", alpha=4, freeze_first=freeze_first)
    a = (
        fs.run(experiment(rounds=0, model=model.replace(freeze_first=False)))
        .params["output"]["lora_a"]
        .astype(float)
    )
    result, b, hidden = fs.run(experiment(model=model)), np.zeros((2, 3)), features(X)
    for _ in range(3):
        each = []
        for h, y in ((hidden[k == OWNERS], Y[k == OWNERS]) for k in range(3)):
            own = a, b
            for _ in range(2):
                scores = h @ (FIRST["output"]["kernel"] + 2 * own[0] @ own[1]) + FIRST["output"]["bias"]
                gradient = 2 * h.T @ slope(scores, y)
                own = (
                    own[0] - 0.3 * gradient @ own[1].T * (not freeze_first),
                    own[1] - 0.3 * own[0].T @ gradient,
                )
            each.append(own)
        before, exact = a @ b, np.mean([first @ second for first, second in each], 0)
        a, b = (np.mean(factor, 0) for factor in zip(*each, strict=True))
    np.testing.assert_allclose(
        result.model().params["output"]["kernel"], FIRST["output"]["kernel"] + 2 * a @ b, atol=1e-5
    )
    error = np.linalg.norm(exact - a @ b) / np.linalg.norm(exact - before)
    assert result.metrics["lora_error"][-1] == pytest.approx(error, rel=1e-3, abs=1e-12)
    assert (error < 1e-12) == freeze_first


class Tied(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embedding = nn.Embed(301, 256)
        return embedding.attend(jnp.tanh(nn.Dense(256, name="mix")(embedding(tokens).mean(1))))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_large_narrow_weights_train_as_their_wide_copies_and_are_never_widened_whole(dtype):
    shapes = {"Embed_0/embedding": (301, 256), "mix/kernel": (256, 256), "mix/bias": (256,)}
    narrow = {name: (RNG.normal(size=shape) / 8).astype(dtype) for name, shape in shapes.items()}
    data = fs.data.Arrays(x=RNG.integers(301, size=(30, 2)), y=Y, clients=OWNERS)
    found = []
    for init in {name: leaf.astype(np.float32) for name, leaf in narrow.items()}, narrow:
        problem = experiment(data=data, model=fs.models.LoRA(Tied(), 2), init=init).task.problem()
        params = {
            "mix": {"lora_a": np.full((256, 2), 0.1, np.float32), "lora_b": np.eye(2, 256, dtype=np.float32)}
        }

        def loss(params, problem):
            losses, _, _ = problem.forward(params, problem.examples, None, seen := {})
            return losses.mean() + seen["mix"].mean()

        gradient = jax.jit(jax.value_and_grad(loss)).lower(params, problem)
        found.append(trees.flat(gradient.compile()(params, problem)))
    np.testing.assert_allclose(*found, rtol=1e-4, atol=1e-6)
    assert "x256xui16" in gradient.as_text()
    assert "301x256xf32" not in gradient.as_text() and "256x256xf32" not in gradient.as_text()


def test_a_warm_start_keeps_its_vocabulary_and_doubts_other_classes(tmp_path):
    def of_texts(texts, **more):
        data = fs.data.Arrays(x=texts, clients=[0, 1], x_test=["a b c"])
        task = fs.tasks.NextWord(data=data, model=fs.models.LSTM(embedding=2, hidden=2), length=3, **more)
        return fs.Experiment(task=task, rounds=0)

    first = fs.run(of_texts(["a a a", "b b c"]))
    first.model().export(tmp_path / "model.safetensors")
    for init in first, tmp_path / "model.safetensors":
        task = of_texts(["c c c", "b b a"], init=init).task
        np.testing.assert_array_equal(task.dataset().x_test, first.experiment.task.dataset().x_test)

    digits, letters = (
        fs.run(experiment(rounds=0)),
        fs.data.Arrays(x=X, y=np.array([*"abc"])[Y], clients=OWNERS),
    )
    (note,) = experiment(data=letters, init=digits).task.notes()
    assert "stand for [0, 1, 2] where this task has ['a', 'b', 'c']" in note
    assert not experiment(data=letters, init=digits, reinit="output").task.notes()


class OwnFactors(nn.Module):
    @nn.compact
    def __call__(self, x):
        return (
            x
            @ self.param("lora_a", nn.initializers.ones, (2, 4)).T
            @ self.param("lora_b", nn.initializers.ones, (3, 2)).T
        )


@pytest.mark.parametrize(
    "change", [{"model": OwnFactors()}, {"model": fs.models.LoRA(MLP), "algorithm": fs.algorithms.IFCA()}]
)
def test_lora_error_is_left_out_for_a_users_own_factors_and_for_several_models(change):
    assert "lora_error" not in jax.eval_shape(
        lambda: fs.functional.run(experiment(init=None, **change)).metrics
    )
