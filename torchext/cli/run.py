"""torchext run: a command, a server or a training job on top of packs."""

import argparse

from torchext import runners
from torchext.cli.parser import Parser
from torchext.cli.result import Result, say
from torchext.errors import UsageError
from torchext.redaction import redact_command
from torchext.runners.process import closing_lines
from torchext.runners.registry import declared_options, load_runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RUNNER] [OPTION ...] -- ARG ..."
    _add_shared(parser)
    parser.add_argument(
        "rest",
        nargs=argparse.REMAINDER,
        metavar="RUNNER",
        help="vllm, sglang, primus, neuron or another package's, each with a --help of its own; "
        "without one, ARG ... is the command",
    )


def _add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pack", action="append", default=[], help="a pack to serve, by path or URL; may be repeated"
    )
    parser.add_argument("--strict", action="store_true", help="make a miss an error")
    parser.add_argument(
        "--skip-tracing", action="store_true", help="use stored frames in place of Dynamo's traces"
    )
    parser.add_argument(
        "--tune", action="store_true", help="time what a build could not, and add it to the pack"
    )
    parser.add_argument("--metrics", metavar="FILE", help="keep the counts in this file, for Prometheus")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and run nothing")
    parser.add_argument("--arch", metavar="GPU", help="plan for a node of this GPU")
    parser.add_argument(
        "--gpus", type=int, metavar="N", help="how many that node has (default: as here, or 8)"
    )
    parser.add_argument("--log", metavar="FILE", default=True, help="append the output to this file")
    parser.add_argument("--no-log", dest="log", action="store_false", help="keep no log")


def run(args: argparse.Namespace) -> Result:
    split = args.rest.index("--") if "--" in args.rest else len(args.rest)
    name, *words = args.rest[:split] or ["command"]
    runner = load_runner(name)
    parser = Parser(prog=f"torchext run {name}", description=runner.__doc__, conflict_handler="resolve")
    _add_shared(parser)
    runner.add_arguments(parser)
    _, unknown = parser.parse_known_args(words, args)
    if unknown:
        raise UsageError(
            f"unrecognized arguments: {' '.join(redact_command(unknown))}",
            hint=f"the program's own arguments go after --; see {parser.prog} --help",
        )
    plan = runners.plan(
        name,
        args.rest[split + 1 :],
        packs=args.pack,
        strict=args.strict,
        skip_tracing=args.skip_tracing,
        tune=args.tune,
        system=runners.detect(args.arch, args.gpus),
        **{option: getattr(args, option) for option in declared_options(runner)},
    )
    metrics = None if "metrics" in declared_options(runner) else args.metrics  # a runner's own flag wins
    if metrics:
        plan.notes.append(f"the counts are kept in {metrics}")
    if args.dry_run:
        return Result({"runner": name, "plan": plan.to_json()}, str(plan).splitlines())
    outcome = runners.run(plan, log=args.log, stdout=2 if args.json else 1, metrics=metrics)
    _report(plan, outcome)
    if plan.tuning:
        say(f"torchext: {outcome.tuned} new result(s) of tuning are in {plan.tuning.pack}")
    document = {
        "runner": name,
        "plan": plan.to_json(),
        "exit_code": outcome.exit_code,
        "stats": outcome.stats.to_json(),
        "tuned": outcome.tuned,
        "log": outcome.log and str(outcome.log),
        "checkpoints": outcome.checkpoints and str(outcome.checkpoints),
    }
    return Result(document, exit_code=outcome.exit_code)


def _report(plan: runners.Plan, outcome: runners.Outcome) -> None:
    """On stderr, since stdout is the command's."""
    places = {"log": outcome.log, "checkpoints": outcome.checkpoints}
    for line in [
        *(f"{name} in {path}" for name, path in places.items() if path),
        *closing_lines(plan, outcome.stats),
    ]:
        say(f"torchext: {line}")
