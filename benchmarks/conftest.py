import functools
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))

from racing import report
from racing.race import Results, interleave

_results = Results()


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=3, help="how often each contender runs")


@pytest.fixture
def results():
    return _results


@pytest.fixture
def race(benchmark, request):
    return functools.partial(interleave, benchmark, rounds=request.config.getoption("--rounds"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The directory that holds Inductor's part of the corpus."""
    from support.corpus import generated

    directory = tmp_path_factory.mktemp("corpus")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHEXT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        generated.generate(directory)
    return directory


def pytest_terminal_summary(terminalreporter):
    if _results.comparisons or _results.tables:
        directory = Path(__file__).with_name("results")
        directory.mkdir(exist_ok=True)
        (directory / "results.md").write_text(text := report.markdown(_results))
        report.plot(_results, directory / "ratios.png")
        if starts := _results.tables.get(report.STARTS):
            report.plot_starts(starts, directory / "starts.png")
        terminalreporter.write(f"\n{text}\nThe tables and the plots are in {directory}\n")
