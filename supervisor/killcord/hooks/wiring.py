from killcord.config.schema import Config
from killcord.daemon.launch import Launch, Runtime, Sidecar


def wire(config: Config, launches: dict[str, Launch], runtime: Runtime) -> Sidecar | None:
    return None
