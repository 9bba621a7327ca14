# Flags of `splitserve coordinator`. Nodes take the model and the engine's flags from it as they start.
model: HuggingFaceTB/SmolLM2-135M-Instruct
api-server-count: 1 # streams outlive a crash of the coordinator's process; give each a CPU and 1Gi
shutdown-timeout: 25 # keep every terminationGracePeriodSeconds at least 10 above this
