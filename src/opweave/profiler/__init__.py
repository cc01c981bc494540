"""Where the time goes: by operator, backward node, compiled kernel and label."""

from opweave.profiler.events import DeviceType
from opweave.profiler.labels import record_function
from opweave.profiler.profiles import ProfilerActivity, profile, supported_activities
from opweave.profiler.schedules import ProfilerAction, schedule
from opweave.profiler.traces import tensorboard_trace_handler

__all__ = [
    "DeviceType",
    "ProfilerAction",
    "ProfilerActivity",
    "profile",
    "record_function",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]
