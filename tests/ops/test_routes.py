import threading

import fastconvlstm
from fastconvlstm import Route
from fastconvlstm.ops.routes import is_explaining, record

DIRECT = Route("conv2d", "forward", "cpu", "direct", 2)
SLOW = Route("tree_crf", "backward", "reference", "plain PyTorch", None, "no kernel")


def test_the_table_groups_repeats():
    with fastconvlstm.explain() as routes:
        assert str(routes) == "No fastconvlstm op ran."
        for route in (DIRECT, SLOW, DIRECT):
            record(route)
    assert str(routes).splitlines() == [
        "calls  op        pass      back end   algorithm      threads  fallback",
        "2      conv2d    forward   cpu        direct         2",
        "1      tree_crf  backward  reference  plain PyTorch           no kernel",
    ]


def test_a_block_hears_inner_blocks_and_other_threads_and_nothing_after_it():
    with fastconvlstm.explain() as outer:
        with fastconvlstm.explain() as inner:
            thread = threading.Thread(target=record, args=[DIRECT])
            thread.start()
            thread.join()
        record(SLOW)
    record(DIRECT)
    assert (inner, outer, is_explaining()) == ([DIRECT], [DIRECT, SLOW], False)
