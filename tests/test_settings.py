import pytest

from torchext import settings
from torchext.errors import UsageError


@pytest.mark.parametrize(
    ("value", "packs"),
    [
        (None, []),
        (" a.pack , ,/b c.pack:/d,", ["a.pack", "/b c.pack", "/d"]),
        (
            "/a:https://host:8080/b.pack#sha256=00, s3://fleet/c",
            ["/a", "https://host:8080/b.pack#sha256=00", "s3://fleet/c"],
        ),
        ("https://user:pass,word@host/a,b", ["https://user:pass,word@host/a", "b"]),
    ],
)
def test_packs_are_split_at_commas_and_paths_at_colons(value, packs):
    assert settings.split_packs(value) == packs


def test_a_mistyped_url_is_refused_without_showing_its_password():
    with pytest.raises(UsageError, match="two slashes") as raised:
        settings.split_packs("/a,https:/user:secret@host/b")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("pack", ["/a,b.pack", "/12:30.pack", "https://host/a,b"])
def test_a_name_that_children_would_misread_is_refused(pack):
    with pytest.raises(UsageError, match="cannot be passed on"):
        settings.join_packs([pack])


@pytest.mark.parametrize(
    ("value", "on"), [(None, False), (" ", False), ("OFF", False), ("1", True), (" True ", True)]
)
def test_switches_take_the_usual_words(value, on):
    assert settings.parse_flag(settings.STRICT, value) is on


def test_a_switch_takes_no_other():
    with pytest.raises(UsageError, match="TORCHEXT_STRICT is 'maybe'"):
        settings.parse_flag(settings.STRICT, "maybe")
