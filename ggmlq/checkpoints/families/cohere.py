"""Cohere 2: Command R7B, Command A and Tiny Aya.

Attention and the feed-forward block read the same norm, and only the layers with a sliding window
have rotary positions.
"""

from ...model import views
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.layer_kinds import SLIDING, WINDOW_KEY, window_metadata
from ..parts.rope import rope_settings
from ..parts.tables import require_tied_output, varied
from ..tokenizers.vocabulary import TokenizerQuirks
from .llama import llama_table, require_usual_head_size


class Cohere2(Family):
    architecture = "cohere2"
    tokenizer = TokenizerQuirks(renames={"smollm": "command-r"})

    @property
    def table(self) -> Table:
        table = llama_table(
            reorder=False,
            requires={
                "order_of_interleaved_layers": ["local_attn_first"],
                "position_embedding_type": ["rope_gptj"],
                "rotary_pct": [1],
            },
            vocab_size=256000,
            max_position_embeddings=8192,
            layer_norm_eps=1e-5,
            logit_scale=0.0625,
            sliding_window=4096,
            sliding_window_pattern=4,
            tie_word_embeddings=True,
        )
        del table["metadata"]["attention.layer_norm_rms_epsilon"]
        metadata = {
            "attention.layer_norm_epsilon": {"float": "layer_norm_eps"},
            WINDOW_KEY: "sliding_window",
            "logit_scale": {"float": "logit_scale"},
        }
        return varied(table | {"rope": False}, changes={"ffn_norm": None}, metadata=metadata)

    def extras(self, config: Settings) -> Extras:
        require_usual_head_size(config)
        config.positive("logit_scale")  # llama.cpp would take 0 for 1.
        values = window_metadata(config, config.count("sliding_window_pattern"), 4)
        if WINDOW_KEY in values or config.values.get("sliding_window", 0) is None:
            raise config.error(f"no layer has {SLIDING}, which llama.cpp needs in Cohere 2")
        return Extras(values | rope_settings(config, "linear", "yarn").values, [])

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        """Drops the biases, which some checkpoints store as zeros."""
        biases = [tensor for tensor in stored if tensor.name.endswith(".bias")]
        for bias in biases:
            if not views.same_values(bias, views.zeros(bias.name, bias.shape)):
                raise checkpoint.config.error(
                    f"{bias.label} is not zero, and llama.cpp's Cohere 2 has no biases"
                )
        return [tensor for tensor in stored if tensor not in biases]

    def check(self, model: LazyModel) -> None:
        require_tied_output(model, "Cohere 2")
