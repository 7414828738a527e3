"""Keeps others' libraries from calling out, where no sandbox does. tests/conftest.py sets more."""


def offline(home):
    """The variables, with `home` as the home."""
    # Without this file, Ray asks cloud metadata servers where it runs, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
    }
