import itertools

import pytest

from fastconvlstm import tag_constraints

PREFIXES = {"BIO": "BI", "IOB1": "BI", "BIOES": "BIES", "BILOU": "BILU"}


def span_tags(scheme, kind, length, follows_its_kind):
    if scheme == "IOB1":
        prefixes = "IB"[follows_its_kind] + "I" * (length - 1)
    elif scheme == "BIO":
        prefixes = "B" + "I" * (length - 1)
    else:
        _, _, last, alone = PREFIXES[scheme]
        prefixes = alone if length == 1 else "B" + "I" * (length - 2) + last
    return tuple(f"{prefix}-{kind}" for prefix in prefixes)


def encodings(scheme, length, previous_kind=None):
    """The tags of every way to lay spans over `length` words."""
    if length == 0:
        return {()}
    found = {("O", *rest) for rest in encodings(scheme, length - 1)}
    for kind, size in itertools.product(["PER", "WORK-OF-ART"], range(1, length + 1)):
        first = span_tags(scheme, kind, size, kind == previous_kind)
        found |= {first + rest for rest in encodings(scheme, length - size, kind)}
    return found


@pytest.mark.parametrize("scheme", PREFIXES)
def test_exactly_the_encodings_of_spans_are_allowed(scheme):
    tags = [f"{prefix}-{kind}" for kind in ("PER", "WORK-OF-ART") for prefix in PREFIXES[scheme]]
    tags.insert(1, "O")
    pairs, first, last = (each.tolist() for each in tag_constraints(tags, scheme).values())
    for length in range(1, 5):
        allowed = {
            tuple(tags[label] for label in path)
            for path in itertools.product(range(len(tags)), repeat=length)
            if first[path[0]] and last[path[-1]]
            if all(pairs[one][other] for one, other in itertools.pairwise(path))
        }
        assert allowed == encodings(scheme, length)


def test_a_mapping_is_read_by_its_keys_and_types_are_optional():
    assert tag_constraints({2: "O", 0: "I", 1: "B"}, "BIO")["allowed"].tolist() == [
        [True, True, True],
        [True, True, True],
        [False, True, True],
    ]


@pytest.mark.parametrize(
    ("tags", "scheme", "message"),
    [
        (["O"], "IOB", "scheme: expected one of"),
        (["O", "S-PER"], "BIO", "tags: expected 'B-TYPE', 'I-TYPE' or 'O' .* got 'S-PER'"),
        (["O", "BI-PER"], "BIO", "got 'BI-PER'"),
        (["O", ""], "BIO", "got ''"),
        (["O", 1], "BIO", "tags: expected names"),
        ([], "BIO", "tags: expected at least one"),
        ({"O", "B"}, "BIO", "tags: expected names in the labels' order"),
        ({"O": 0, "B": 1}, "BIO", "tags: expected the keys 0 to 1"),
    ],
)
def test_a_bad_argument_is_named(tags, scheme, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tag_constraints(tags, scheme)
