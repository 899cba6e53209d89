"""Every failure that edgefuse reports."""


class Error(Exception):
    """Base of all edgefuse errors."""


class ModelError(Error):
    """The model file is damaged, or uses something that edgefuse lacks."""


class InputError(Error):
    """The caller's arguments or input data are wrong."""


class DeviceError(Error):
    """A driver or device failed, is missing, or has too little memory."""


class InternalError(Error):
    """A fault in edgefuse itself. The exception behind it is its `__cause__`."""


class NeedsDataError(Exception):
    """The graph's shapes depend on input data, and the trace was given none.

    It never reaches a caller.
    """


class NeedsPythonError(NeedsDataError):
    """The data is for a host function, whose name is the argument."""
