"""The tensors that each legacy loader needs. Most of these files do not count their own."""

import re
from collections.abc import Iterator

from ..errors import BadValueError, printable, quoted
from ..model.model import LazyModel

# Braces hold alternatives, or the header's field that counts the numbers which stand there.
_GPT_LAYER = "model/h{n_layer}/{attn/c_attn,attn/c_proj,mlp/c_fc,mlp/c_proj}"
_BARK = (
    f"{_GPT_LAYER}/w model/h{{n_layer}}/ln_{{1,2}}/g "
    "model/{wpe,ln_f/g} model/wte/{n_wtes} model/lm_head/{n_lm_heads}"
)
_WHISPER_LAYER = "{attn_ln,attn.query,attn.value,attn.out,mlp_ln,mlp.0,mlp.2}.{weight,bias}"
_NEEDED = {
    "bark": _BARK,
    "bark-early": _BARK,
    "bark-ten-field": _BARK,
    "gpt2": f"{_GPT_LAYER}/{{w,b}} "
    "model/h{n_layer}/ln_{1,2}/{g,b} model/{wte,wpe,ln_f/g,ln_f/b}",
    "gptj": "transformer.h.{n_layer}.attn.{q,k,v,out}_proj.weight "
    "transformer.h.{n_layer}.{ln_1,mlp.fc_in,mlp.fc_out}.{weight,bias} "
    "transformer.wte.weight {transformer.ln_f,lm_head}.{weight,bias}",
    "whisper": f"encoder.blocks.{{n_audio_layer}}.{_WHISPER_LAYER} "
    f"decoder.blocks.{{n_text_layer}}.{_WHISPER_LAYER} "
    "encoder.blocks.{n_audio_layer}.attn.key.weight "
    "decoder.blocks.{n_text_layer}.{attn,cross_attn}.key.weight "
    "decoder.blocks.{n_text_layer}.cross_attn{_ln,.query,.value,.out}.{weight,bias} "
    "{encoder,decoder}.positional_embedding decoder.token_embedding.weight "
    "{encoder.conv1,encoder.conv2,encoder.ln_post,decoder.ln}.{weight,bias}",
}


def refuse_missing_tensors(model: LazyModel) -> None:
    present = {(tensor.section, tensor.name) for tensor in model.tensors}
    # The only section without a place for the weights' type is Bark's codec, which is copied.
    for section in (s.name for s in model.sections if s.ftype_at is not None):
        for template in _NEEDED.get(model.format, "").split():
            for name in _expanded(template, model, f"{section}." if section else ""):
                if (section, name) not in present:
                    raise BadValueError(
                        f"{printable(model.path)} lacks the tensor {quoted(name)}, which its "
                        "loader needs. It may be cut off: download or convert it again."
                    )


def _expanded(template: str, model: LazyModel, prefix: str) -> Iterator[str]:
    match = re.fullmatch(r"(.*?)\{(.*?)\}(.*)", template)
    if match is None:
        yield template
        return
    start, inner, end = match.groups()
    for choice in inner.split(",") if "," in inner else range(model.setting(prefix + inner, 0)):
        yield from _expanded(f"{start}{choice}{end}", model, prefix)
