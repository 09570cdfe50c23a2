from killcord.config.schema import Config
from killcord.daemon.launch import Sidecar

LINGER_S = 15.0


def alerts_sidecar(config: Config) -> Sidecar | None:
    if config.telegram or config.alerts.urls_file or config.alerts.heartbeat_url or config.approval.on_answer:
        return Sidecar("killcord.alerts", linger_s=LINGER_S)
    return None
