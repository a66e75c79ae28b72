"""Errors that a user can put right. The CLI prints these as one message, with no traceback."""


class TracekitError(Exception):
    """Something is wrong with the call or its input. The message says what, where, and what to do."""


class InvalidTraceError(TracekitError):
    """The file is damaged, is not a trace, or breaks a rule of the format."""


class ReplayError(TracekitError):
    """A run started and could not be finished as planned."""
