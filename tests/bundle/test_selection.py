import itertools

import pytest

from torchext.bundle import Bundle, Launch, Slice


def selected(device, *targets):
    bundle = Bundle("k", (), tuple(Slice(target, b"", Launch("k", 1, 64, 0), "") for target in targets))
    chosen = bundle.select(device)
    return chosen and chosen.target


def target_id(sramecc, xnack):
    return "gfx942" + (f":sramecc{sramecc}" if sramecc else "") + (f":xnack{xnack}" if xnack else "")


@pytest.mark.parametrize("device", list(itertools.product("+-", repeat=2)), ids="".join)
def test_a_bare_setting_matches_both_signs_and_opposite_signs_never_match(device):
    for built in itertools.product(("", "+", "-"), repeat=2):
        fits = all(ours in ("", theirs) for ours, theirs in zip(built, device, strict=True))
        assert selected(target_id(*device), target_id(*built)) == (target_id(*built) if fits else None)


@pytest.mark.parametrize(
    ("device", "targets", "expected"),
    [
        ("gfx942:sramecc+:xnack-", "gfx942 gfx942:xnack+ gfx942:xnack-", "gfx942:xnack-"),
        ("gfx942:sramecc+:xnack-", "gfx942 gfx942:xnack+", "gfx942"),
        ("gfx942:sramecc+:xnack-", "gfx9-4-generic:sramecc+:xnack- gfx942", "gfx942"),
        ("gfx950:sramecc+:xnack-", "gfx9-4-generic gfx942", "gfx9-4-generic"),
        ("gfx90a:sramecc+:xnack-", "gfx9-4-generic gfx9-generic", None),
        ("gfx908:sramecc+:xnack-", "gfx90a", None),
        ("gfx942:sramecc+:xnack-", "gfx90a", None),
        ("gfx950:sramecc+:xnack-", "gfx90a gfx942", None),
        ("gfx942", "gfx942:xnack-", None),
        ("gfx1101", "gfx1100 gfx110", None),
        ("gfx1101", "gfx1100 gfx11-generic", "gfx11-generic"),
        ("gfx942", "", None),
    ],
)
def test_the_most_specific_slice_that_fits_is_selected(device, targets, expected):
    assert selected(device, *targets.split()) == expected
