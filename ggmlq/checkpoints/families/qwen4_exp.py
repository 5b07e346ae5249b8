"""`qwen4_exp`, as in Qwen3.8-Flash-Next: Qwen3.5-MoE with three additions.

Hyper-connections mix several residual streams in place of each norm. An indexer picks the tokens
that full attention sees. One layer adds embeddings of n-grams, which it finds by their hashes.
"""

import re
from dataclasses import dataclass, replace

import numpy as np

from ...errors import quoted
from ...kernels.pieces import Piece
from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...qtype import QType
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Step, Table
from ..parts.experts import LAYER, misshapen
from ..parts.layer_kinds import FULL, layer_count
from ..parts.recurrent import KERNEL, size_by_layer, where
from ..parts.tables import PLUS_ONE, module, picked, varied
from .qwen3_5 import is_full, starts_prediction
from .qwen_moe import Qwen35Moe

_WIDTH, _STREAMS = "hidden_size", "hc_count * hidden_size"
_TABLE = "model.ngram_embedding"  # Its layer's number is left out, as in llama.cpp.
_SHARD = re.compile(r".*\.ngram_embedding\.(?:shard_([0-9]{1,9})\.)?weight", re.S)
_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_MOST_IN_NGRAM, _MOST_NGRAM_HEADS = 8, 64
_DEFAULTS: Table = {
    "num_experts": 512, "num_experts_per_tok": 10, "partial_rotary_factor": 1, "hc_count": 4,
    "hc_lowrank": 320, "ple_layer_ids": [], "ple_conv_kernel_size": 4, "ngram_size": 3,
    "heads_per_ngram": 8, "ple_embed_dim": _WIDTH,
    "output_gate_type": "silu",
}  # fmt: skip
_TRANSPOSED = Step(lambda t, _: views.transposed(t), lambda t, _: views.transposed(t))


@dataclass(frozen=True)
class Qwen4Exp(Qwen35Moe):
    hashing: tuple[tuple[int, ...], ...] = ()  # These are the values of _HASH_KEYS, if it has any.

    architecture = "qwen4exp"

    @property
    def one_way_part(self) -> str:
        return "n-gram embeddings"

    @property
    def table(self) -> Table:
        rules = [
            *_mixer_rules("model.hyper_connection_mixer", "output_hc", injects=False),
            *_mixer_rules(f"{LAYER}.attn_hyper_connection", "blk.{n}.hc_attn"),
            *_mixer_rules(f"{LAYER}.mlp_hyper_connection", "blk.{n}.hc_ffn"),
            *where(is_full, _indexer_rules()),
            *where(_has_ngrams, _ngram_rules()),
            *where(starts_prediction, _prediction_rules()),
            {"from": f"{_TABLE}.weight", "to": "per_layer_token_embd.weight", "optional": True},
            *({"from": f"{LAYER}.ple.ple_embedding.{name}", "drop": True} for name in _HASH_KEYS),
        ]
        replaced = ["attn_norm", "post_attention_norm", "output_norm"]
        replaced += ["nextn.eh_proj", "nextn.hnorm", "nextn.shared_head_norm"]
        metadata = {
            "hyper_connection.count": "hc_count",
            "hyper_connection.low_rank": "hc_lowrank",
            "attention.indexer.head_count": "indexer_n_heads",
            "attention.indexer.key_length": "indexer_head_dim",
            "attention.indexer.top_k": "indexer_budget",
        }
        table = varied(
            super().table, changes=dict.fromkeys(replaced), rules=rules, metadata=metadata
        )
        table["defaults"] |= _DEFAULTS
        table["requires"] |= {"output_gate_type": ["sigmoid"], "indexer_kv_heads": [1]}
        return table

    def configure(self, checkpoint: Checkpoint) -> Settings:
        config, indexed = checkpoint.config, ("indexed_attention", "qwen_sparse_attention")
        if config.get("layer_types") is None:
            return config
        kinds = config.strings("layer_types")
        return config.changed(layer_types=[FULL if kind in indexed else kind for kind in kinds])

    def extras(self, config: Settings) -> Extras:
        config.count("hc_count", least=2)
        config.count("indexer_compress_ratio", least=2)
        config.count("indexer_budget / indexer_compress_ratio")
        values = super().extras(config).values
        if not (layers := sorted(set(config.indices("ple_layer_ids")))):
            return Extras(values, [])
        if layers[1:] or not layers[0] or is_full(config, layers[0] - 1):
            raise config.wrong("ple_layer_ids", "one layer of linear attention for llama.cpp")
        if config.count("ple_embed_dim") != config.count(_WIDTH):
            raise config.wrong("ple_embed_dim", "hidden_size for llama.cpp")
        counts = {
            "ple.ngram_size": config.count("ngram_size", least=2, most=_MOST_IN_NGRAM),
            "ple.heads_per_ngram": config.count("heads_per_ngram"),
            "ple.conv_kernel": config.count("ple_conv_kernel_size"),
            "embedding_length_per_layer_input": _ngram_width(config),
        }
        values |= {key: Value.of(Kind.U32, count) for key, count in counts.items()}
        return Extras(values | {"ple.layers": Value.array(Kind.I32, [layers[0] - 1])}, [])

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        """Joins the shards of the n-grams' embeddings."""
        config, shards, others = checkpoint.config, {}, []
        for tensor in stored:
            if found := _SHARD.fullmatch(tensor.name):
                shards[int(found[1] or 0)] = tensor
            else:
                others.append(tensor)
        if config.get("ple_layer_ids"):
            others.append(_joined(shards, checkpoint))
        else:
            others += shards.values()  # which the table refuses
        return super().prepare(others, checkpoint)

    def for_tensors(self, prepared: list[LazyTensor], config: Settings) -> Family:
        family = super().for_tensors(prepared, config)
        assert isinstance(family, Qwen4Exp)
        if not config.get("ple_layer_ids"):
            return family
        lengths = (config.count("ngram_size"), *[_ngram_heads(config)] * 2)
        hashing = tuple(
            _whole_numbers(prepared, name, length, config)
            for name, length in zip(_HASH_KEYS, lengths, strict=True)
        )
        rows = next(tensor.shape[0] for tensor in prepared if tensor.name == f"{_TABLE}.weight")
        ranges = zip(*hashing[1:], strict=True)
        if not all(0 < size <= min(rows, 2**31 - 1) - offset for offset, size in ranges):
            raise config.error(
                f"the n-grams' hashes do not fit the {rows} rows of their embeddings. Is the "
                "checkpoint complete?"
            )
        return replace(family, hashing=hashing)

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        config = checkpoint.config
        with_head = config.changed(num_hidden_layers=layer_count(config) + self.predictors)
        ratios = size_by_layer(with_head, "indexer_compress_ratio", lambda _, n: is_full(config, n))
        values = {"attention.compress_ratios": ratios}
        if self.hashing:
            arrays = (Value.array(Kind.U64, numbers) for numbers in self.hashing)
            values |= dict(zip(_HASH_KEYS.values(), arrays, strict=True))
            values |= _hashed_tokens(checkpoint.folder.settings("config.json"))
        own = {f"{self.architecture}.{key}": value for key, value in values.items()}
        return super().finish(model.with_metadata(own), checkpoint)


def _has_ngrams(config: Settings, layer: int) -> bool:
    return layer + 1 in config.indices("ple_layer_ids")


def _ngram_heads(config: Settings) -> int:
    lengths = config.count("ngram_size", least=2) - 1
    return lengths * config.count("heads_per_ngram", most=_MOST_NGRAM_HEADS // lengths)


def _ngram_width(config: Settings) -> int:
    return config.count(f"ple_embed_dim / {_ngram_heads(config)}")


def _joined(shards: dict[int, LazyTensor], checkpoint: Checkpoint) -> LazyTensor:
    config = checkpoint.config
    missing = next(number for number in range(len(shards) + 1) if number not in shards)
    if not shards or missing < len(shards):
        raise config.error(
            f"shard {missing} of ngram_embedding is missing. Is the checkpoint complete?"
        )
    for shard in shards.values():
        if shard.shape[1:] != (_ngram_width(config),):
            raise misshapen(config.origin, shard, f"and needs rows of {_ngram_width(config)}")
    return replace(views.stacked([shards[n] for n in sorted(shards)]), name=f"{_TABLE}.weight")


def _whole_numbers(
    tensors: list[LazyTensor], name: str, length: int, config: Settings
) -> tuple[int, ...]:
    """Reads one of the hash's constants, which are too large for floats."""
    for tensor in tensors:
        fits = (tensor.qtype, tensor.shape) == (QType.I64, (length,))
        if fits and tensor.name.endswith(f".ple_embedding.{name}"):
            return tuple(tensor.read(Piece(0, length)).view(np.uint64).tolist())
    raise config.error(
        f"the n-grams need a tensor {quoted(name)} of {length} 64-bit integers. Is the checkpoint "
        "complete, and were its integers kept as they were?"
    )


def _hashed_tokens(whole: Settings) -> dict[str, Value]:
    """Returns the token at which n-grams end, and the one that stands for a picture's part."""
    text = whole.section("text_config") if whole.get("text_config") else whole
    ends = text.get("eos_token_id")
    first = text.changed(eos_token_id=ends[0]) if isinstance(ends, list) and ends else text
    tokens = {"ple.eos_token_id": first.count("eos_token_id", least=0)}
    if whole.get("image_token_id") is not None:
        tokens["ple.image_token_id"] = whole.count("image_token_id", least=0)
    return {key: Value.of(Kind.U32, token) for key, token in tokens.items()}


def _mixer_rules(source: str, target: str, *, injects: bool = True) -> list[Table]:
    injection = module(f"{source}.block_inject_weight", f"{target}_inject", "hc_count", _STREAMS)
    return [
        module(f"{source}.hc_norm", f"{target}_norm", _STREAMS, steps=[PLUS_ONE]),
        module(f"{source}.input_mix_weight_down", f"{target}_down", "hc_lowrank", _STREAMS),
        module(f"{source}.input_mix_weight_up", f"{target}_up", _STREAMS, "hc_lowrank"),
        *([injection] if injects else []),
    ]


def _indexer_rules() -> list[Table]:
    def queries(config: Settings) -> tuple[int, list[int]]:
        heads = config.count("indexer_n_heads", most=1 << 10)
        return heads + 1, list(range(heads))

    def key(config: Settings) -> tuple[int, list[int]]:
        heads = config.count("indexer_n_heads", most=1 << 10)
        return heads + 1, [heads]

    source, target, size = f"{LAYER}.self_attn.indexer", "blk.{n}.indexer", "indexer_head_dim"
    fused = f"{source}.index_qk_proj"
    return [
        module(fused, f"{target}.q_proj", f"indexer_n_heads * {size}", _WIDTH,
               steps=[picked(queries)]),
        module(fused, f"{target}.k_proj", size, _WIDTH, steps=[picked(key)]),
        module(f"{source}.q_layernorm", f"{target}.q_norm", size, steps=[PLUS_ONE]),
        module(f"{source}.k_layernorm", f"{target}.k_norm", size, steps=[PLUS_ONE]),
    ]  # fmt: skip


def _ngram_rules() -> list[Table]:
    source, target = f"{LAYER}.ple", "blk.{n}.ple"
    return [
        module(f"{source}.key_proj", f"{target}_key", _STREAMS, _WIDTH),
        module(f"{source}.value_proj", f"{target}_value", _WIDTH, _WIDTH),
        module(f"{source}.conv1d", f"{target}_conv1d", _STREAMS, "ple_conv_kernel_size",
               steps=[KERNEL], float32=True),
        *(
            module(f"{source}.norm_{x}", f"{target}_norm_{x}", _STREAMS, steps=[PLUS_ONE])
            for x in ("key", "query", "conv")
        ),
    ]  # fmt: skip


def _prediction_rules() -> list[Table]:
    source, target = f"{LAYER}.mtp", "blk.{n}.nextn"
    return [
        # These two are joined side by side.
        module([f"{source}.fc_embedding", f"{source}.fc_hidden"], f"{target}.eh_proj", _WIDTH,
               f"2 * {_WIDTH}", transpose=True, steps=[_TRANSPOSED]),
        module(f"{source}.pre_fc_norm_hidden", f"{target}.hnorm", _STREAMS, steps=[PLUS_ONE]),
        *_mixer_rules(f"{source}.hyper_connection_mixer", f"{target}.hc_head", injects=False),
    ]  # fmt: skip
