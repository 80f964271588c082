"""Every failure that users should expect. Each message is one line that names the cause and the way out."""


class MsiFillError(Exception):
    """Base of all expected failures."""


class UsageError(MsiFillError, ValueError):
    """An option or setting is wrong, whatever the data."""


class InputError(MsiFillError):
    """A scene, history, mask or model can't be read or used."""


class TooCloudyError(MsiFillError):
    """The scene has too little clear ground to learn from."""


class FitError(MsiFillError):
    """A fit diverged."""


class OutputError(MsiFillError):
    """The result can't be written."""
