from killcord.config.schema import Config
from killcord.daemon.launch import Sidecar


def alerts_sidecar(config: Config) -> Sidecar | None:
    return None
