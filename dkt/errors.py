"""The error that users see."""


class InputError(ValueError):
    """A mistake that the user can mend.

    The message names the file or option, the cause and the remedy. The command line prints it
    without a traceback and exits with status 2.
    """
