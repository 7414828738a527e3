"""Two keys' settings, compared in the words that a user would type."""

import re
from collections.abc import Iterator, Mapping

from torchext.keys.withholding import TORCHS, WITHHELD

_FUNCTIONS = {
    "default_dtype": "torch.set_default_dtype",
    "deterministic_algorithms": "torch.use_deterministic_algorithms",
    "deterministic_algorithms_settings": "[deterministic, warn_only, fill_uninitialized_memory]",
    "cache_key_tag": "TORCH_COMPILE_CACHE_KEY_TAG",
    "compile_on_one_rank": "torch.compiler.config.compile_on_one_rank",
    "cuda_matmul_settings": "torch.backends.cuda.matmul's [fp32_precision, "
    "allow_fp16_reduced_precision_reduction, allow_bf16_reduced_precision_reduction]",
}
# Each of these only repeats another part of the key.
_ECHOES = {
    "autocast_state": "autocast",
    "deterministic_algorithms_settings": "deterministic_algorithms",
    "user_defined_triton_source": "the Triton kernel ",
    "triton_kernel_source_codes": "the operator ",
}
Options = Mapping[str, str]


def known_choices(here: Options, stored: Options, by_command: bool = False) -> Iterator[str]:
    """Those of a build's flags that differ, and the precision. Each changes much else in a key."""
    if by_command:  # which has no such flags
        readers = {
            "grad mode": _gradients,
            "the mode": mode_of,
            "autocast": autocast_of,
            "matmul precision": _precision,
        }
        for what, read in readers.items():
            if read(here) != read(stored):
                yield f"{what} is {read(here) or 'unset'} here, and was {read(stored) or 'unset'}"
        return
    if (grad := here.get("grad_enabled")) != stored.get("grad_enabled"):
        yield (
            "gradients are on here, and it was built without --train; add that, or run under torch.no_grad()"
            if grad == "True"
            else "gradients are off here, and it was built with --train; build it without, too"
        )
    for flag, read in (("--mode", mode_of), ("--autocast", autocast_of)):
        if (ours := read(here)) != (theirs := read(stored)):
            wanted, was = (f"with {flag} {value}" if value else f"without {flag}" for value in (ours, theirs))
            yield f"it was built {was}; build it {wanted}"
    if (ours := _precision(here)) != (theirs := _precision(stored)):
        yield (
            f'torch.set_float32_matmul_precision is "{ours}" here, and was "{theirs}"; '
            "make the same call in the factory"
        )


def other_options(here: Options, stored: Options) -> Iterator[str]:
    here, stored = ({name: TORCHS.withhold(text) for name, text in each.items()} for each in (here, stored))
    names = [name for name in sorted({*here, *stored}) if here.get(name) != stored.get(name)]
    for name in names:
        if name in _ECHOES and any(other != name and other.startswith(_ECHOES[name]) for other in names):
            continue
        value, was = here.get(name, "unset"), stored.get(name, "unset")
        shown = re.sub(r"^functorch\.", "torch._functorch.config.", _FUNCTIONS.get(name, name))
        if "#" not in (value[0], was[0]) and not WITHHELD.search(value + was):
            yield f"{shown} is {value} here, and was {was}"
        else:
            yield f"{shown} {'is new' if was == 'unset' else 'is gone' if value == 'unset' else 'differs'}"


def _gradients(options: Options) -> str:
    return "on" if options.get("grad_enabled") == "True" else "off"


def mode_of(options: Options) -> str:
    tunes, captures = (options.get(name) == "True" for name in ("max_autotune", "triton.cudagraphs"))
    if tunes:
        return "max-autotune" if captures else "max-autotune-no-cudagraphs"
    return "reduce-overhead" if captures else ""


def autocast_of(options: Options) -> str:
    found = re.search(r"'cuda', torch\.(\w+)", options.get("autocast") or options.get("autocast_state", ""))
    return found[1] if found else ""


def _precision(options: Options) -> str:
    return "high" if "'tf32'" in options.get("cuda_matmul_settings", "") else "highest"
