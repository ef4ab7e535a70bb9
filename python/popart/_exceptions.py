"""The exceptions. The two that Rust raises are defined there."""

from ._native import popart_exception, popart_runtime_error

__all__ = [
    "OutOfMemoryException",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "poplar_application_runtime_error",
    "poplar_exception",
    "poplar_recoverable_runtime_error",
    "poplar_runtime_error",
    "poplar_system_runtime_error",
    "poplar_unknown_runtime_error",
    "poplar_unrecoverable_runtime_error",
    "poplibs_exception",
]

# Of the rest, only `poplar_runtime_error` is raised here. Programs name all in `except` clauses.


class popart_internal_exception(popart_exception):
    """A fault in the framework."""


class OutOfMemoryException(popart_exception):
    """A model does not fit on its IPUs."""

    def getSummaryReport(self) -> str:
        """What is known of the failure."""
        return str(self)

    def getProfilePath(self) -> str:
        """Empty, since a program that would not fit an IPU still runs here."""
        return ""


class poplar_exception(Exception):
    """A failure below the framework."""


class poplar_runtime_error(poplar_exception):
    """A failure while a program runs on a device."""


class poplar_application_runtime_error(poplar_runtime_error):
    """A run-time failure that the program caused."""


class poplar_system_runtime_error(poplar_runtime_error):
    """A run-time failure that the system caused."""


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    """A system failure that a reset cures."""

    recoveryAction: str | None = None


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    """A system failure that no reset cures."""


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    """A system failure of unknown cause."""


class poplibs_exception(Exception):
    """A failure in an op library."""
