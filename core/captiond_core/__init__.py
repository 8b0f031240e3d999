"""The code that the API, the workers and the command line share."""

import os

__version__ = "0.1.0"

# Both libraries report usage by default, and read these variables once, at import time.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
