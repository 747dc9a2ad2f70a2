"""The NVIDIA Dynamo worker: `python -m mstar.integrations.dynamo`."""
