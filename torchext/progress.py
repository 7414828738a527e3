"""How long work reports on itself. The library is silent; the CLI passes a display."""


class Progress:
    """Ignores everything. Subclasses may be called from any thread."""

    def update(self, task: str, done: int, total: int | None = None) -> None:
        """`task`, such as "slices" or "tracing for mi300x", has come this far. The total may grow."""
