"""The step of a release that verifies the conversion, and what the card says of it."""

from ..errors import BadValueError, printable
from ..job import Job
from ..remarks import note
from ..verification.report import subjects
from ..verification.verify_model import verify_conversion

NOT_VERIFIED = "The conversion was not verified against the original checkpoint."
_ON_THE_CARD = {
    "tokens": "token ids",
    "start tokens": "start tokens",
    "stop tokens": "stop tokens",
    "chat template": "rendered chats",
    "computation": "the results of the first layers",
}


def verified(job: Job, work: str) -> str:
    """Verify the job's conversion, refuse a wrong one, and return the sentences for the card."""
    findings = verify_conversion(job, work)
    if faults := [finding.detail for finding in findings if finding.outcome == "different"]:
        raise BadValueError(
            f"The conversion of {printable(job.source.path)} is not that model, so nothing was "
            f"released. {' '.join(faults)} To look into it, write a file with `ggmlq quantize` and "
            "give it to `ggmlq verify`; a release from a GGUF file is not verified."
        )
    unchecked = subjects(findings, "unchecked")
    for detail in dict.fromkeys(f.detail for f in findings if f.outcome == "unchecked"):
        note(f"The conversion was not verified in full. {detail}")
    if not (same := subjects(findings, "same")):
        return NOT_VERIFIED
    text = f"The unquantized conversion agreed with transformers in {_listed(same)}."
    if unchecked:
        text += f" Not verified: {_listed(unchecked)}."
    if "tokens" in subjects(findings, "unavoidable"):
        text += " llama.cpp tokenizes a few unusual texts in its own way, as with any GGUF file."
    if job.source.conversion.lora:
        text += " The layers were run without the adapters."
    before, after = job.model.metadata, job.output_metadata()
    prefixes = f"{job.model.architecture}.", "tokenizer."
    if any(before.get(key) != after.get(key) for key in before | after if key.startswith(prefixes)):
        text += " The metadata that was set afterwards was not verified."
    return text


def _listed(names: list[str]) -> str:
    *others, last = (_ON_THE_CARD.get(name, name) for name in names)
    return f"{', '.join(others)} and {last}" if others else last
