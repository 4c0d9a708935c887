"""A pytest plug-in that runs every Triton kernel on the emulator, in place of the interpreter."""

from tests.emulator.driver import DRIVER


def pytest_addoption(parser):
    parser.addoption("--card", type=int, default=90, help="the compute capability to emulate")


def pytest_configure(config):
    DRIVER.activate(config.getoption("card"), executes=True)
