# HARDWARE=gpu docker compose up
#
# Participants take the machine's GPUs in turn.
services:
  hardware:
    environment:
      ZO_FED_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
