"""The exceptions. They are written here because one of them has two bases."""


class Error(Exception):
    """What failed, on what, and what to do about it."""

    __module__ = "kvrack"


class ConfigError(Error):
    """A mistake in the config, or a place that it names cannot be used."""

    __module__ = "kvrack"


class InputError(Error, ValueError):
    """A mistake in the arguments of a call, or an argument past a limit."""

    __module__ = "kvrack"


class ClosedError(Error):
    """Used after it was closed, or in a process that inherited it through a fork."""

    __module__ = "kvrack"
