from tests.emulator import CARDS, SMALL_SHARED_BYTES, compile_for  # noqa: F401
