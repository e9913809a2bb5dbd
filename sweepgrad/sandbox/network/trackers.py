"""Switch trackers to their own offline modes, where an empty answer from the proxy would make them fail or wait."""

OFFLINE = {
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "offline",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_XET": "1",  # The Hub's client then speaks plain HTTPS, whose answers the proxy knows.
}
