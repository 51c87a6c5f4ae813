# The default. Each container would otherwise take every core of the machine.
services:
  hardware:
    environment:
      ZO_FED_DEVICE: cpu
      ZO_FED_THREADS: ${ZO_FED_THREADS:-2}
