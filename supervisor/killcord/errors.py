EXIT_LOCKED = 124
EXIT_ERROR = 125


class KillcordError(Exception):
    """A failure to show as it is: the message names the cause and the next step."""


class ConfigError(KillcordError):
    """A setting or flag is wrong."""


class RequestError(KillcordError):
    """A request cannot be carried out, and has changed nothing."""
