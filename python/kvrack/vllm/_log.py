"""The connector's logger. vLLM shows, in its own format, only the loggers under its own."""

import logging

log = logging.getLogger("vllm.kvrack")
