from killcord.alerts.errands import FailedError
from killcord.store import disk


def read_lines(path: str, content: str) -> list[str]:
    """Its lines, less blanks and comments. No error quotes any."""
    try:
        data = disk.read(path)
        if data is not None:
            lines = map(str.strip, data.decode("utf-8-sig").splitlines())
            return [line for line in lines if line and not line.startswith("#")]
        cause = "there is no such file"
    except OSError as error:
        cause = str(error.strerror)
    except UnicodeDecodeError:
        cause = "it is not saved as UTF-8"
    raise FailedError(f"cannot read {path}: {cause}. It should hold {content}.", lasting=True)
