# mypy: allow-untyped-defs, allow-incomplete-defs
"""Names a bad index without making the host wait for the device.

The kernels write their first fault into a record in pinned host memory. Each call looks at the
record, which costs one read, and raises if the device has written to it since the last.
"""

import functools

import torch
import triton
import triton.language as tl

from fastconvlstm.ops.crf.problem import UNKNOWN_LABEL

# A code packs the kind, the sample and the node, and the lowest code is reported.
BAD_PARENT, CYCLE, BAD_COUNT, BAD_LABEL, BAD_TYPE = map(tl.constexpr, range(1, 6))
INDEX_BITS = tl.constexpr(30)
MOST_INDICES = tl.constexpr((1 << INDEX_BITS.value) - 1)
NO_FAULT = tl.constexpr(2**63 - 1)


@triton.jit
def note_fault(fault, kind, sample, node, values, is_wrong):
    """Keeps the lowest code of each lane, with its value."""
    code = (((kind << INDEX_BITS) + sample) << INDEX_BITS) + node
    is_first = is_wrong & (code < fault[0])
    return tl.where(is_first, code, fault[0]), tl.where(is_first, values, fault[1])


@triton.jit
def first_fault(fault):
    code = tl.min(fault[0])
    return code, tl.max(tl.where(fault[0] == code, fault[1], -NO_FAULT - 1))


@triton.jit
def report_fault(state, record, code, SIZE: tl.constexpr):
    if code != NO_FAULT:
        sample = (code >> INDEX_BITS) & MOST_INDICES
        fields = (
            code,
            tl.load(state.faults + 2 * sample + 1),
            state.nodes,
            state.trees,
            state.tables,
        )
        for index in tl.static_range(len(fields)):
            tl.store(record + index, fields[index])
        tl.store(record + len(fields), SIZE)


class FaultRecord:
    """Holds what `report_fault` writes, or a code of 0."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_deferred = device.type == "cuda"  # On CPU tensors, a launch runs at once.
        self.tensor = torch.zeros(6, dtype=torch.int64, device="cpu", pin_memory=self.is_deferred)
        self._fields = self.tensor.numpy()

    def take(self) -> str | None:
        """The message of the fault that has arrived, if any, which is then forgotten."""
        if not self._fields[0]:
            return None
        if self.device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return None
            torch.cuda.synchronize(self.device)  # The other fields may still be on their way.
        message = _describe(*self._fields.tolist())
        self._fields[0] = 0
        return message


record_of = functools.cache(FaultRecord)


def _describe(code: int, value: int, nodes: int, trees: int, tables: int, size: int) -> str:
    rest, node = divmod(code, MOST_INDICES.value + 1)
    kind, sample = divmod(rest, MOST_INDICES.value + 1)
    in_tree, in_batch = [sample, node] if trees > 1 else [node], [sample, node]
    of_sample = f" of sample {sample}" if trees > 1 else ""
    return {
        BAD_PARENT.value: f"parents: expected -1 for a root or a node in [0, {nodes}), "
        f"got {value} at {in_tree}",
        CYCLE.value: f"parents: expected a forest, got a cycle through node {node}{of_sample}",
        BAD_COUNT.value: f"num_labels: expected counts in [1, {size}], got {value} at [{node}]",
        BAD_LABEL.value: f"labels: expected a label in [0, {size}) and below its node's count, "
        f"or {UNKNOWN_LABEL} for an unknown one, got {value} at {in_batch}",
        BAD_TYPE.value: f"edge_types: expected a type in [0, {tables}), got {value} at {in_batch}",
    }[kind]
