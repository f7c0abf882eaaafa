import warnings


class Notice(UserWarning):
    """A choice that was made for the user, and that they may want to make themselves."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)
