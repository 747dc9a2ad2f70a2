"""mstar inside NVIDIA Dynamo and Triton."""
