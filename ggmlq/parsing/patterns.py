"""Regular expressions that users write."""

import re
import warnings

from ..errors import BadValueError, printable, quoted

_ATOM = r"(?:\\.|\[[^]]{1,99}\]|[^\\()[])"
_REPEATED_REPEAT = re.compile(
    rf"(?<!\\)\((?:\?:)?{_ATOM}[*+]\??(?>(?:{_ATOM}[*?])*)\)[*+]"
)  # as (.*)+


def compile_pattern(pattern: str, origin: str, flags: int = 0) -> re.Pattern[str]:
    if nested := _REPEATED_REPEAT.search(pattern):
        raise BadValueError(
            f"{origin}: {quoted(nested[0])} repeats a repetition, which can take years to match "
            "against one name; drop the outer one."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(pattern, flags)
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        raise BadValueError(
            f"{origin}: {quoted(pattern)} is not a regular expression: {printable(error)}. "
            "For any text, write .* rather than *."
        ) from None
