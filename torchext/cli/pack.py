"""torchext pack diff|merge|thin|push|pull"""

import argparse
import os
from dataclasses import replace

from torchext.cli import diff
from torchext.cli.display import show_progress
from torchext.cli.result import Result, size
from torchext.compiler.codegen import fuse_here
from torchext.errors import UsageError
from torchext.progress import Progress
from torchext.store import Pack
from torchext.store.address import PackAddress
from torchext.store.entry import KERNELS
from torchext.store.remote import pull, push
from torchext.store.writing import merge_packs, thin_pack
from torchext.targets import parse_archs, targets_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary)

    compared = action("diff", "show what came, went or changed; exits 1 if anything did, and 2 on an error")
    compared.add_argument("old", metavar="OLD", help="a path or a URL")
    compared.add_argument("new", metavar="NEW")

    merge = action("merge", "join packs, such as a build's shards; the later one wins where two overlap")
    merge.add_argument("packs", nargs="+", metavar="PACK")
    merge.add_argument("-o", "--output", required=True, metavar="PACK", help="the pack to write or add to")

    thin = action("thin", "keep only some targets of a pack")
    thin.add_argument("pack", metavar="PACK")
    thin.add_argument("--arch", required=True, action="append", metavar="LIST", help="such as mi300x,gfx950")
    thin.add_argument("-o", "--output", required=True, metavar="PACK", help="the pack to write or add to")

    push = action("push", "check a pack and upload it")
    push.add_argument("pack", metavar="PACK")
    push.add_argument(
        "url",
        metavar="URL",
        help="oci://REGISTRY/NAME:TAG, s3://..., https://...; a final / gets the file's name",
    )

    pull = action("pull", "download a pack and check it")
    pull.add_argument("url", metavar="URL", help="add #sha256=DIGEST to accept only that pack")
    pull.add_argument(
        "-o", "--output", metavar="PACK", help="default: the URL's file name; a pack there is kept as *.old"
    )


def run(args: argparse.Namespace) -> Result:
    action = {"diff": diff.run, "merge": _merge, "thin": _thin, "push": _push, "pull": _pull}[args.action]
    with show_progress() as progress:
        return action(args, progress)


def _merge(args: argparse.Namespace, progress: Progress) -> Result:
    merge_packs(list(map(_local, args.packs)), _local(args.output), progress, fuse_here)
    return _report(Pack(_local(args.output)))


def _thin(args: argparse.Namespace, progress: Progress) -> Result:
    thin_pack(_local(args.pack), targets_of(parse_archs(args.arch)), _local(args.output), progress, fuse_here)
    return _report(Pack(_local(args.output)))


def _push(args: argparse.Namespace, progress: Progress) -> Result:
    source = PackAddress(_local(args.pack))
    destination = _inside(PackAddress.parse(args.url), source.location)
    pack, digest = push(source, destination, progress)
    report = _report(pack, destination.name)
    if not (oci := destination.oci):
        return report
    pinned = f"oci://{oci.registry}/{oci.repository}@{digest}"
    return Result({**report.document, "pinned": pinned}, [*report.lines, f"pinned: {pinned}"])


def _pull(args: argparse.Namespace, progress: Progress) -> Result:
    source = PackAddress.parse(args.url)
    name = f"{source.oci.repository.removesuffix('.pack')}.pack" if source.oci else source.name
    destination = _inside(PackAddress(_local(args.output or ".")), name)
    return _report(pull(source, destination, progress), destination.name)


def _local(name: str) -> str:
    source = PackAddress.parse(name)
    if source.is_remote:
        raise UsageError(f"{source.name} is not a file", hint="`torchext pack pull` and `push` move packs")
    if source.sha256:
        Pack(source.location).check_pin(source)
    return source.location


def _inside(destination: PackAddress, origin: str) -> PackAddress:
    """A destination that is a directory gets the origin's file name."""
    place = destination.location
    if not place.endswith("/") and (destination.is_remote or not os.path.isdir(os.path.expanduser(place))):
        return destination
    name = os.path.basename(origin.removesuffix("?***"))
    if name in ("", ".", "..") or "***" in name:
        raise UsageError(f"{origin} does not end in a file's name", hint="name the pack with -o")
    return replace(destination, location=f"{place.rstrip('/')}/{name}")


def _report(pack: Pack, name: str | None = None) -> Result:
    name, manifest, digest = name or pack.name, pack.manifest, pack.sha256()
    kernels, targets = manifest.entries.get(KERNELS, 0), ", ".join(manifest.targets) or "no target"
    return Result(
        {"pack": name, "bytes": pack.size, "sha256": digest, "manifest": manifest.to_json()},
        [f"{name}: {kernels} kernels for {targets}, {size(pack.size)}", f"sha256={digest}"],
    )
