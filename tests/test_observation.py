import enum
import logging
import sys

from torchext.observation import Ran, observing

TORCHS = {"__name__": "torch.something"}
exec("def call(function, *arguments): return function(*arguments)", TORCHS)
call = TORCHS["call"]


def inner():
    pass


def outer():
    inner()


def unseen():
    pass


class Mode(enum.Enum):
    ONE = 1

    @classmethod
    def _missing_(cls, value):
        return cls.ONE


def names(codes):
    return {code.co_name for code in codes}


def test_it_sees_what_torch_calls_directly_or_through_pythons_library():
    logger, tracer = logging.Logger("own"), sys.gettrace()
    logger.addFilter(lambda _: False)
    with observing(ran := Ran()):
        outer()
        call(outer)
        call(Mode, "other")
        call(logger.error, "a filter shapes nothing")
        with observing(None):
            call(unseen)
        with observing(nested := Ran()):
            call(outer)
    call(unseen)
    assert (names(ran.foreign), names(nested.foreign)) == ({"outer", "_missing_"}, {"outer"})
    assert (ran.torchs, sys.gettrace()) == ({call.__code__: TORCHS}, tracer)
