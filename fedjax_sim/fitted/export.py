"""A model and its preprocessing as one file of plain arrays. docs/finished-model.md has the layout."""

import json
import os
import pathlib
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.errors import InputError, SimulationWarning, brief, import_extra, suggest
from fedjax_sim.core.frames import cell_text
from fedjax_sim.core.version import VERSION
from fedjax_sim.data.columns import unpacked
from fedjax_sim.data.tables.cells import GAPS
from fedjax_sim.models.network import Weights
from fedjax_sim.tasks.supervised.schema import Schema

FORMAT = 1
_SUFFIXES = (".npz", ".safetensors")

Arrays = dict[str, np.ndarray]


def destination(path: Any, overwrite: bool) -> pathlib.Path:
    """The file that a user's path names. Raises `InputError` if a model cannot go there."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    file = pathlib.Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's own raises on `~draft`)
    if file.suffix.lower() not in _SUFFIXES or "\0" in text:
        raise InputError(
            f"A model cannot be exported to {brief(path)}; end the name with .npz or .safetensors."
        )
    if os.path.lexists(file) and not overwrite:
        raise InputError(f"{file} exists; name another file, or replace that one with overwrite=True.")
    return file


def contents(weights: Weights, schema: Schema, client: Any, about: Mapping[str, Any]) -> Arrays:
    """All of the file's arrays. The one named `about` holds JSON: these entries, and the schema's."""
    arrays, shape = _flat(weights), jax.tree.map(lambda rows: rows.shape[1:], unpacked(schema.example))
    entries = {"format": FORMAT, "fedjax_sim": VERSION, **about, "example_shape": shape, **schema.meaning()}
    recipe, fitted = schema.recipe or {}, schema.fitted
    if "fill" in recipe:
        rows, owners = _scaling_rows(recipe, client)
        arrays |= {f"features/{name}": recipe[name][rows] for name in ("fill", "center", "spread")}
        gaps = GAPS | {word.lower() for word in np.asarray(recipe.get("missing", ())).tolist()}
        entries |= {"gaps": sorted(gaps), "clip": recipe["clipped"], **owners}
    if "widths" in recipe:
        entries["party_features"] = recipe["widths"]
    if "divisor" in recipe:
        entries |= {"divisor": recipe["divisor"], "invert": "invert" in recipe}
    arrays |= {f"labels/{name}": fitted[name] for name in ("origin", "unit") if name in fitted}
    arrays["about"] = np.frombuffer(json.dumps(entries, default=_plain).encode(), np.uint8)
    # safetensors reads an array's memory as it lies.
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}


def _flat(weights: Weights) -> Arrays:
    tree = trees.plain(weights)
    arrays = dict(zip(trees.names(tree), leaves := jax.tree.leaves(tree), strict=True))
    if len(arrays) < len(leaves):
        raise InputError("Two of the model's arrays have one path; take the slashes out of their names.")
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise InputError(f"The model's {name} holds NaN or infinity; export a run that did not diverge.")
    # NumPy alone does not know bfloat16, which frozen weights may have.
    return {name: one.astype(np.float32) if one.dtype.kind == "V" else one for name, one in arrays.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _scaling_rows(recipe: Mapping[str, Any], client: Any) -> tuple[Any, dict[str, Any]]:
    """The rows of the scaling that go in the file, and whose they are. One client's file has no other's."""
    last = len(recipe["fill"]) - 1
    ids = np.asarray(recipe.get("client_ids", ())).tolist()
    if client is None:
        column = next(iter(recipe.get("client", ())), None)
        return slice(None), {"clients": ids[:last], "client_column": column}
    if ids and cell_text(client) not in ids:
        message = f"No client {brief(client)} has a scaling of its own, so the file has the pooled one; "
        warnings.warn(message + suggest(client, ids[:20]), SimulationWarning, stacklevel=4)
    row = min(ids.index(cell_text(client)), last) if cell_text(client) in ids else last
    return [row], {"clients": [], "client_column": None}


def privacy_entry(privacy: Mapping[str, Any], fitted: list[str], is_own: bool) -> dict[str, Any]:
    """A private run's guarantee, with what went into the file that it does not cover. Warns of that."""
    if "deployment" in privacy:
        message = "epsilon is the deployment's, and does not cover these weights; guard them like the data."
        warnings.warn(message, SimulationWarning, stacklevel=3)
        return {**privacy, "not_covered": ["the weights, since epsilon is the deployment's", *fitted]}
    if exposed := ["the weights, which are one client's own"] * is_own + fitted:
        message = (
            f"The run's epsilon does not cover all that went into the file: {'; '.join(exposed)}. Share it "
            "only with those who may see the data, or export the server's model of a run that fits nothing, "
            "as with Table(scale={'age': (0, 100)})."
        )
        warnings.warn(message, SimulationWarning, stacklevel=3)
    return {**privacy, "not_covered": [*exposed, *privacy.get("not_covered", ())]}


def write(file: pathlib.Path, arrays: Mapping[str, Any]) -> None:
    """Writes beside the file and then takes its place, so that a failure leaves an earlier one whole."""
    encoded = None
    if file.suffix.lower() == ".safetensors":
        encoded = import_extra("safetensors.numpy", "pretrained", "Unlike .npz, a .safetensors file").save(
            arrays
        )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".exporting-", dir=file.parent) as scratch:
            with (new := pathlib.Path(scratch, "model")).open("wb") as stream:
                np.savez(stream, **arrays) if encoded is None else stream.write(encoded)
                stream.flush()
                os.fsync(stream)
            new.replace(file)
    except OSError as error:
        raise InputError(f"Cannot write {file} ({error.strerror or error}); name another file.") from error
