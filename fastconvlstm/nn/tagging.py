"""The transitions that the usual schemes for tagging spans allow."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice


class Constraints(TypedDict):
    """Keyword arguments of :class:`ChainCRF`."""

    allowed: Tensor
    allowed_start: Tensor
    allowed_end: Tensor


class _Scheme(NamedTuple):
    """Each field but the first lists the prefixes that have a property."""

    prefixes: str
    needs_previous: str  # Only after a tag of the same type that is `joinable`.
    joinable: str
    needs_next: str  # Only before a tag of the same type that `needs_previous`.


_SCHEMES = {
    "BIO": _Scheme("BI", needs_previous="I", joinable="BI", needs_next=""),
    "IOB1": _Scheme("BI", needs_previous="B", joinable="BI", needs_next=""),
    "BIOES": _Scheme("BIES", needs_previous="IE", joinable="BI", needs_next="BI"),
    "BILOU": _Scheme("BILU", needs_previous="IL", joinable="BI", needs_next="BI"),
}


def tag_constraints(tags: Iterable[str] | Mapping[int, str], scheme: str) -> Constraints:
    """The constraints under which a :class:`ChainCRF` only gives well-formed spans.

    - ``"BIO"`` (IOB2): a span is B, then any number of I.
    - ``"IOB1"``: a span is all I, but starts with B right after a span of its type.
    - ``"BIOES"``: a span is S alone; or B, any number of I, then E.
    - ``"BILOU"``: the same, with U for S and L for E.

    Args:
        tags: the name of each label in order, or a mapping from 0, 1, ... to names, such as a
            Hugging Face ``id2label``. A name is ``"O"``, or a prefix with an optional type, as in
            ``"B-PER"`` or ``"B"``.
        scheme: one of the above.

    Returns:
        The keyword arguments `allowed` (K, K), `allowed_start` (K,) and `allowed_end` (K,), as
        bool tensors on the CPU.

    Example:
        >>> tag_constraints(["O", "B-PER", "I-PER"], "BIO")["allowed_start"]
        tensor([ True,  True, False])
    """
    check_choice("scheme", scheme, _SCHEMES)
    rules = _SCHEMES[scheme]
    parsed = [_parse(tag, scheme) for tag in _in_order(tags)]

    def has(prefixes: str) -> Tensor:
        return torch.tensor([prefix in prefixes for prefix, _ in parsed], device="cpu")

    types = [kind for _, kind in parsed]
    kinds = torch.tensor([types.index(kind) for kind in types], device="cpu")
    needs_previous, needs_next = has(rules.needs_previous), has(rules.needs_next)
    joined = has(rules.joinable)[:, None] & needs_previous & (kinds[:, None] == kinds)
    return {
        "allowed": joined | ~(needs_next[:, None] | needs_previous),
        "allowed_start": ~needs_previous,
        "allowed_end": ~needs_next,
    }


def _in_order(tags: Iterable[str] | Mapping[int, str]) -> list[str]:
    if isinstance(tags, Mapping):
        if set(tags) != set(range(len(tags))):
            raise ValueError(f"tags: expected the keys 0 to {len(tags) - 1}, got {list(tags)}")
        tags = [tags[label] for label in range(len(tags))]
    if isinstance(tags, (str, set, frozenset)) or not isinstance(tags, Iterable):
        raise TypeError(f"tags: expected names in the labels' order, got {type(tags).__name__}")
    names = list(tags)
    if not names:
        raise ValueError("tags: expected at least one name, got none")
    return names


def _parse(tag: str, scheme: str) -> tuple[str, str]:
    """A tag's prefix and its type."""
    prefixes = _SCHEMES[scheme].prefixes
    if not isinstance(tag, str):
        raise TypeError(f"tags: expected names, got {tag!r}")
    prefix, _, kind = tag.partition("-")
    if tag != "O" and prefix not in tuple(prefixes):
        forms = ", ".join(f"'{prefix}-TYPE'" for prefix in prefixes)
        raise ValueError(f"tags: expected {forms} or 'O' in the {scheme} scheme, got {tag!r}")
    return prefix, kind
