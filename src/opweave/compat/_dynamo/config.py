"""`torch._dynamo.config` can be imported, and is `compiler.config`."""

import sys

from opweave.capture.config import config

config.__spec__ = __spec__
sys.modules[__name__] = config
