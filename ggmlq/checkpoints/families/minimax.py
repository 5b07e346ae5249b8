"""MiniMax-M2, whose checkpoints name their experts as Mixtral's do."""

from ...model.model import LazyModel
from ...settings import Settings
from ..family import Checkpoint, Extras, Table
from ..parts.experts import MLP, check_expert_counts, routed_rules, with_feed_forward
from ..parts.rope import partial_rope
from ..parts.tables import with_defaults, with_own_output
from ..tokenizers.vocabulary import TokenizerQuirks
from .llama import llama_table, whole_norm_rules
from .mixtral import Mixtral

_EXPERTS, _INNER = "num_local_experts", "intermediate_size"
_SIGMOID = 2


class MiniMaxM2(Mixtral):
    architecture = "minimax-m2"
    tokenizer = TokenizerQuirks(renames={"gpt-4o": "minimax-m2"})

    @property
    def table(self) -> Table:
        table = llama_table(
            reorder=False,
            requires={
                "scoring_func": ["sigmoid"],
                "use_qk_norm": [True],
                "qk_norm_type": ["per_layer"],
                "shared_intermediate_size": [0],
            },
            num_key_value_heads=8,
            num_experts_per_tok=8,
            max_position_embeddings=196608,
            rope_theta=5_000_000,
        )
        bias = {
            "from": f"{MLP}.e_score_correction_bias",
            "to": "blk.{n}.exp_probs_b.bias",
            "shape": [_EXPERTS],
        }
        metadata = {
            "expert_count": _EXPERTS,
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": _INNER,
            "expert_gating_func": _SIGMOID,
        }
        rules = [*whole_norm_rules(), *routed_rules(_EXPERTS, _INNER), bias]
        return with_feed_forward(table | {"rope": False}, rules, metadata)

    def configure(self, checkpoint: Checkpoint) -> Settings:
        config = with_defaults(checkpoint.config, {"head_dim": 128})
        if config.get("rotary_dim") is None:
            return config
        share = config.count("rotary_dim") / config.count("head_dim")
        return with_defaults(config, {"partial_rotary_factor": share})

    def extras(self, config: Settings) -> Extras:
        check_expert_counts(config, _EXPERTS)
        return partial_rope(config)

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        return with_own_output(model)
