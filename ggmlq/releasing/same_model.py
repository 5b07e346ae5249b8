"""Telling whether a folder's earlier release is of this model, wherever either has been copied."""

from contextlib import closing, suppress

import numpy as np

from ..encoding.pieces import PIECE_WEIGHTS, Piece
from ..errors import ExistsError, GgmlqError, option, printable
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..qtype import QType
from ..sources.spec import SourceSpec
from .identity import Identity
from .record import Product, Record, digest

_LEAST_COSINE = 0.8  # between a model's weights and their coarsest quantization


def claim_for_model(record: Record, model: LazyModel, identity: Identity) -> None:
    """With `force`, another model's files are no longer the release's, and so are not deleted."""
    fingerprint = digest(sorted(t.read(_first_row(t)).tobytes() for t in model.tensors if t.size))
    earlier = [*record.products.values(), *record.waiting.values()]
    if record.model:
        is_same = record.model == fingerprint
    else:
        files = [product for product in earlier if "target" in product.facts]
        is_same = any(identity.stem in product.name for product in earlier) and (
            not files or any(_was_made_from(file, model) for file in files)
        )
    if earlier and not is_same and not record.force:
        raise ExistsError(
            f"{printable(record.folder)} holds the release of another model, or of other weights "
            f"({printable(earlier[-1].name)}). Choose another folder, or pass "
            f"{option('force', True)} to replace what is in the way."
        )
    if not is_same:
        record.products, record.waiting = {}, {}
    record.model = fingerprint


def _first_row(tensor: LazyTensor) -> Piece:
    return Piece(0, min(tensor.columns, PIECE_WEIGHTS))


def _was_made_from(product: Product, model: LazyModel) -> bool:
    """ggmlq 0.1.0 recorded no fingerprint, so its files themselves are compared with the model."""
    originals = {(t.section, t.name, t.shape): t for t in model.tensors if t.size}
    cosines = []
    with suppress(GgmlqError, OSError), closing(SourceSpec(product.paths[0]).open()) as file:
        for tensor in file.tensors:
            if original := originals.get((tensor.section, tensor.name, tensor.shape)):
                a, b = (t.read_floats(_first_row(t)).astype(np.float64) for t in (tensor, original))
                if tensor.qtype is QType.F32 and not np.allclose(a, b):
                    return False
                if tensor.qtype is not QType.F32 and a.any() and b.any():
                    cosines.append(a @ b / np.sqrt((a @ a) * (b @ b)))
        return not cosines or bool(np.median(cosines) > _LEAST_COSINE)
    return False
