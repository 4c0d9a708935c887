"""The label of an event: a tuple (Subject, Object, Locative, Verb, Preposition) of indices."""

from collections.abc import Sequence

import torch
from torch import Tensor

ENTITIES = ("None", "Performer", "Object 1", "Object 2")
VERBS = ("None", "pushes", "pulls", "rolls", "slides")
PREPOSITIONS = ("None", "past", "from", "to")
SLOTS = {
    "Subject": ENTITIES,
    "Object": ENTITIES,
    "Locative": ENTITIES,
    "Verb": VERBS,
    "Preposition": PREPOSITIONS,
}
SLOT_SIZES = tuple(len(names) for names in SLOTS.values())
SUBJECT, OBJECT, LOCATIVE, VERB, PREPOSITION = range(len(SLOTS))
NONE = 0


def is_valid(tuples: Tensor) -> Tensor:
    """Tells which of `tuples` (..., 5) can describe an event.

    One cannot if it fills a slot without a verb, has one entity in two slots, or has only one of
    Locative and Preposition.
    """
    subject, object_, locative, verb, preposition = tuples.unbind(-1)
    valid = (verb != NONE) | (tuples == NONE).all(-1)
    for first, second in ((subject, object_), (subject, locative), (object_, locative)):
        valid &= (first == NONE) | (first != second)
    return valid & ((locative == NONE) == (preposition == NONE))


def valid_tuples() -> Tensor:
    """All 305 valid tuples, (305, 5), in lexical order."""
    every = torch.cartesian_prod(*(torch.arange(size) for size in SLOT_SIZES))
    return every[is_valid(every)]


def most_frequent(tuples: Tensor) -> Tensor:
    """The commonest row of `tuples` (N, 5): the paper's baseline always predicts it."""
    distinct, counts = tuples.unique(dim=0, return_counts=True)
    return distinct[counts.argmax()]


def sentence(event: Sequence[int]) -> str:
    """Puts a tuple into words.

    Example:
        >>> sentence((1, 3, 2, 2, 2))
        'The performer pulls object 2 from object 1.'
    """
    if not any(event):
        return "Nothing happens."
    entity = ("", "the performer", "object 1", "object 2")
    words = (
        entity[event[SUBJECT]] or "something",
        VERBS[event[VERB]] if event[VERB] else "(no verb)",
        entity[event[OBJECT]],
        PREPOSITIONS[event[PREPOSITION]] if event[PREPOSITION] else "",
        entity[event[LOCATIVE]],
    )
    return " ".join(filter(None, words)).capitalize() + "."
