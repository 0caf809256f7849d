"""The base of all models, the pure `init` and `apply` that each gives, and those for a Flax Linen module."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct, traverse_util

from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import Part, values
from fedjax_sim.core.problem import static

# The names that models give their switch between training and evaluation, each with its value in training.
_SWITCHES = {
    "train": True,
    "training": True,
    "is_train": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


# Layers' outputs by their paths, and under None the model's features.
Seen = dict[str | None, Any]


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """The inputs and outputs that a task's model must have.

    Attributes:
        example: the shape of one example.
        outputs: how many numbers to give for it, or for each of its pixels or words.
        at_each_place: whether those are for each pixel or word.
        tokens: where an example is a row of whole numbers from 0, one more than the largest.
        is_text: whether those are words or characters, with 0 as padding.
    """

    example: tuple[int, ...]
    outputs: int
    at_each_place: bool = False
    tokens: int | None = None
    is_text: bool = False


class Layer(NamedTuple):
    """A module in a model: the names that lead to its variables, and its class."""

    path: tuple[str, ...]
    kind: type


class Weights(NamedTuple):
    """A model's trained parameters, and the variables that its forward pass updates, such as BatchNorm's."""

    params: Any
    statistics: Any = None


class Training(NamedTuple):
    """What a forward pass gets in training: a random key, and which of the batch's rows are not padding."""

    key: jax.Array
    real: jax.Array

    def mask_for(self, x: jax.Array, given: jax.Array | None) -> jax.Array:
        """Which of a BatchNorm's inputs count, beside any mask of the model's own."""
        if len(x) % len(self.real):
            raise InputError(
                f"A BatchNorm gets the shape {x.shape} from a batch of {len(self.real)}, so padding cannot "
                "be kept out of it; keep the batch on the first axis, or use GroupNorm or LayerNorm."
            )
        real = jnp.repeat(self.real, len(x) // len(self.real)).reshape(-1, *[1] * (x.ndim - 1))
        return real if given is None else real & given


class Edits(NamedTuple):
    """What wrappers change in a Flax model's layers, which are known by their paths.

    Attributes:
        added: from a dense layer's path, its input, the axes that it sums over and its kernel's shape, to
            what is added to its output.
        is_held: whether a BatchNorm uses its running statistics in training too.
    """

    added: Callable[[tuple[str, ...], jax.Array, tuple[int, ...], tuple[int, ...]], Any] | None = None
    is_held: Callable[[tuple[str, ...]], bool] = lambda _: False


_EDITS: contextvars.ContextVar[Edits] = contextvars.ContextVar("edits")


def edits() -> Edits:
    """Those of the forward pass that is being traced."""
    return _EDITS.get(Edits())


@contextlib.contextmanager
def edited(**changes: Any) -> Iterator[None]:
    """Within this, a forward pass has these `Edits`."""
    token = _EDITS.set(edits()._replace(**changes))
    try:
        yield
    finally:
        _EDITS.reset(token)


class Network(struct.PyTreeNode, kw_only=True):
    """A model as `init` and `apply`. It `has_modes` unless training draws nothing and keeps no statistics."""

    name: str = static()
    has_modes: bool = static(True)

    def init(self, key: jax.Array, x: jax.Array) -> Weights:
        """The first weights, for batches like `x`."""
        raise NotImplementedError

    def apply(self, weights: Weights, x: jax.Array, training: Training | None = None) -> tuple[Any, Any]:
        """The outputs, and the statistics afterwards."""
        raise NotImplementedError

    def watched(self, seen: Seen, weights: Weights, x: jax.Array, training: Training | None) -> Any:
        """`apply`, which also fills `seen` if it can."""
        return self.apply(weights, x, training)

    def layers(self, key: jax.Array, x: jax.Array) -> set[Layer]:
        """Its Flax modules at every depth, which `init` finds. A model that is not Flax's has none."""
        return set()

    def as_nnx(self, weights: Weights) -> Any:
        """A new NNX module with these weights."""
        raise InputError(f"The model {self.name} is not an NNX module; use its params and statistics.")

    def whole(self, weights: Weights) -> Weights:
        """The weights of the plain model, with no wrapper, that gives the same outputs."""
        return weights

    def without_weights(self) -> tuple["Network", Weights | None]:
        """The architecture alone, and any first weights that it held."""
        return self, None


class Wrapper(Network, kw_only=True):
    """A network around another. A subclass changes what it needs, and `_through` for the forward pass."""

    inner: Network

    def _through(self, forward: Callable[..., Any], weights: Weights, x: Any, training: Any) -> Any:
        """What `forward`, which is the inner network's, gives."""
        raise NotImplementedError

    def _inner_weights(self, weights: Weights) -> Weights:
        """Those with which the inner network alone gives the same outputs."""
        return weights

    def init(self, key: jax.Array, x: jax.Array) -> Weights:
        return self.inner.init(key, x)

    def apply(self, weights: Weights, x: jax.Array, training: Training | None = None) -> tuple[Any, Any]:
        return self._through(self.inner.apply, weights, x, training)

    def watched(self, seen: Seen, weights: Weights, x: jax.Array, training: Training | None) -> Any:
        return self._through(functools.partial(self.inner.watched, seen), weights, x, training)

    def layers(self, key: jax.Array, x: jax.Array) -> set[Layer]:
        return self.inner.layers(key, x)

    def whole(self, weights: Weights) -> Weights:
        return self.inner.whole(self._inner_weights(weights))

    def without_weights(self) -> tuple[Network, Weights | None]:
        inner, weights = self.inner.without_weights()
        return self.replace(inner=inner), weights


def mode_arguments(names: Iterable[str], training: bool) -> dict[str, bool]:
    """The value for each of these names that is a switch between training and evaluation."""
    return {name: _SWITCHES[name] == training for name in names if name in _SWITCHES}


def could_be_tokens(dtype: Any) -> bool:
    """Whether examples of this type reach a model as whole numbers."""
    return jnp.issubdtype(dtype, jnp.integer) and dtype != jnp.uint8


def key_of(training: Training | None) -> jax.Array:
    """A forward pass's random key. In evaluation it is always the same one."""
    return jax.random.key(0) if training is None else training.key


class Model(Part, module="models"):
    """A family of networks. The data decides the shape of the input and the number of outputs."""

    @property
    def _read_by_host(self) -> tuple[str, ...]:
        return tuple(values(self))

    @property
    def _base(self) -> Any:
        """The model that this one wraps, if any."""
        return None

    def _first_params(self) -> Any:
        """Parameters to start from in place of random ones, as dicts of NumPy arrays; or None."""
        return self._base._first_params() if isinstance(self._base, Model) else None

    def _stamp(self) -> Hashable:
        """A cheap value that changes when those do."""
        return self._base._stamp() if isinstance(self._base, Model) else None

    def _trained(self) -> tuple[str, ...] | None:
        """The names of the parameters that train, or None if all do."""
        return self._base._trained() if isinstance(self._base, Model) else None

    def network(self, spec: ModelSpec) -> Network:
        """The network of this family that fits a task. Raises `InputError` if there is none."""
        return LinenNetwork(name=type(self).__name__, module=self.build(spec), has_modes=False)

    def build(self, spec: ModelSpec) -> nn.Module:
        """That network as a Flax module."""
        self._require_fit(spec)
        return _Layers(self, spec)

    def _require_fit(self, spec: ModelSpec) -> None:
        name = type(self).__name__
        if spec.is_text:
            raise InputError(f"{name} takes numbers, and the data is text; use LSTM.")
        if spec.at_each_place:
            raise InputError(f"{name} scores a whole example, and the task scores each pixel; use UNet.")

    def _layers(self, x: jax.Array, spec: ModelSpec) -> jax.Array:
        """The forward pass, which makes its Flax layers as a compact method does."""
        raise NotImplementedError


class _Layers(nn.Module):
    model: Model
    spec: ModelSpec

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.model._layers(x, self.spec)


def network_of(model: Model | nn.Module, spec: ModelSpec) -> Network:
    """The network that a built-in or a user's model has in a task."""
    if isinstance(model, Model):
        return model.network(spec)
    return LinenNetwork(name=type(model).__name__, module=model)


class LinenNetwork(Network, kw_only=True):
    """A Flax Linen module. Every collection but `params` counts as statistics."""

    module: nn.Module = static()

    def init(self, key: jax.Array, x: jax.Array) -> Weights:
        return self._initialised(key, x)[0]

    def layers(self, key: jax.Array, x: jax.Array) -> set[Layer]:
        return self._initialised(key, x)[1]

    def _initialised(self, key: jax.Array, x: jax.Array) -> tuple[Weights, set[Layer]]:
        module, switches = self._in_mode(True)
        try:
            inspect.signature(module.__call__).bind(x, **switches)
        except TypeError as error:
            raise InputError(
                f"The model {self.name} must take a batch alone, or with a switch named train ({error}); "
                "give its other arguments defaults."
            ) from None
        layers: set[Layer] = set()
        with (
            nn.intercept_methods(functools.partial(_check_layer, layers)),
            nn.intercept_methods(
                functools.partial(_call_layer, Training(key, jnp.ones(len(jax.tree.leaves(x)[0]), bool)))
            ),
        ):
            variables = dict(module.init(key, x, **switches))
        params = variables.pop("params", {})
        statistics = {name: collection for name, collection in variables.items() if not _is_sown(collection)}
        # `nn.jit`'s cache would keep one batch's mask for the next. Only its subclass's name gives it away.
        if statistics and any(cls.__name__ == f"Jit{cls.__mro__[1].__name__}" for _, cls in layers):
            raise InputError(
                f"The model {self.name} has BatchNorm and nn.jit; drop nn.jit, as runs are compiled."
            )
        return Weights(params, statistics or None), layers

    def apply(self, weights: Weights, x: jax.Array, training: Training | None = None) -> tuple[Any, Any]:
        variables = {"params": weights.params, **(weights.statistics or {})}
        if not self.has_modes and edits().added is None:
            return self.module.apply(variables, x), None
        module, switches = self._in_mode(training is not None)
        # Flax falls back on the stream `params` for any other name.
        rngs = dict(zip(("params", "dropout"), jax.random.split(key_of(training)), strict=True))
        with nn.intercept_methods(functools.partial(_call_layer, training)):
            outputs, after = module.apply(
                variables, x, rngs=rngs, mutable=list(weights.statistics or ()), **switches
            )
        return outputs, dict(after) or None

    def watched(self, seen: Seen, weights: Weights, x: jax.Array, training: Training | None) -> Any:
        inputs = []

        def watch(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            layer, output = context.module, method(*args, **kwargs)
            if context.method_name == "__call__" and layer.scope is not None:
                seen["/".join(layer.path)] = output
                if args and not all(
                    isinstance(v, Mapping) for v in layer.variables.get("params", {}).values()
                ):
                    inputs.append(args[0])
            return output

        with nn.intercept_methods(watch):
            outputs, statistics = self.apply(weights, x, training)
        seen[None] = inputs[-1] if len(inputs) > 1 else outputs
        return outputs, statistics

    def _in_mode(self, training: bool) -> tuple[nn.Module, dict[str, Any]]:
        """The module and its call's arguments, set for a mode. Flax refuses a switch that both give."""
        fields = [field.name for field in dataclasses.fields(self.module)]
        attributes: dict[str, Any] = mode_arguments(fields, training)
        arguments = inspect.signature(self.module.__call__).parameters.keys() - attributes.keys()
        return self.module.clone(**attributes), mode_arguments(arguments, training)


def _call_layer(training: Training | None, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """An interceptor. In evaluation no layer drops or normalises by the batch, however it was written."""
    # A subclass's own method may have other arguments, so only Flax's, which it calls in turn, is handled.
    handler = _HANDLERS.get(inspect.unwrap(context.orig_method.func))
    return handler(training, context.module, method, *args, **kwargs) if handler else method(*args, **kwargs)


def _dropout(
    training: Any, layer: Any, method: Any, inputs: Any, deterministic: Any = None, rng: Any = None
) -> Any:
    unset = deterministic is None and layer.deterministic is None
    return inputs if training is None else method(inputs, False if unset else deterministic, rng)


def _batch_norm(
    training: Any, layer: Any, method: Any, x: Any, use_running_average: Any = None, mask: Any = None
) -> Any:
    frozen = training is None or bool(use_running_average or layer.use_running_average)
    frozen = frozen or edits().is_held(layer.path)
    if layer.use_running_average is None:
        return method(x, frozen, mask=None if training is None else training.mask_for(x, mask))
    # Flax refuses a mode that is given twice, so call a layer that has the same variables and no mode.
    fields = {field.name: getattr(layer, field.name) for field in dataclasses.fields(nn.BatchNorm)}
    fields.update(use_running_average=None, parent=layer.scope)
    return nn.BatchNorm(**fields)(x, frozen, mask=mask)


def _dense(training: Any, layer: Any, method: Any, inputs: Any) -> Any:
    outputs, added = method(inputs), edits().added
    if added is None or getattr(layer, "batch_dims", None):
        return outputs
    axes = tuple(sorted((np.atleast_1d(getattr(layer, "axis", -1)) % inputs.ndim).tolist()))
    return outputs + added(layer.path, inputs, axes, np.shape(layer.get_variable("params", "kernel")))


_HANDLERS: dict[Any, Any] = {
    inspect.unwrap(nn.Dropout.__call__): _dropout,
    inspect.unwrap(nn.BatchNorm.__call__): _batch_norm,
    inspect.unwrap(nn.Dense.__call__): _dense,
    inspect.unwrap(nn.DenseGeneral.__call__): _dense,
}


def _check_layer(layers: set[Layer], method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """An interceptor for `init`, on a batch of one. It collects the layers, and checks each Conv."""
    layer = context.module
    if layer.scope is not None:
        layers.add(Layer(layer.path, type(layer)))
    shape = np.shape(args[0]) if isinstance(layer, nn.Conv) and args else ()
    if shape[:1] == (1,) and len(shape) == np.size(layer.kernel_size) + 1:
        raise InputError(
            f"A Conv gets the shape {shape} for a batch of one, and would take a whole batch for one image; "
            "add an axis of channels, as in x[..., None]."
        )
    return method(*args, **kwargs)


def _is_sown(collection: Any) -> bool:
    """Whether `sow` made a collection. It appends to tuples, which would grow with every step."""
    return any(isinstance(value, tuple) for value in traverse_util.flatten_dict(collection).values())
